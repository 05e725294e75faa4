"""`samestep verify` and `samestep replay`, which run a script with an observer inside."""
