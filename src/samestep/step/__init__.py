"""The training step: the tree, the exchange, the update and evaluation."""
