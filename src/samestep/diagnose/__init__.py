"""All that looks for a broken promise: the checks in every run, `verify` and `replay`. It changes no bit."""
