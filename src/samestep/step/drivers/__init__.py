"""The three ways to drive a step's passes: a loss function, a `BatchLoss` and the user's own loop."""
