"""`samestep doctor`: whether a cluster can keep the promise."""
