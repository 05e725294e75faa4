"""Runs a user's unmodified script under observation, for `verify` and `replay`."""
