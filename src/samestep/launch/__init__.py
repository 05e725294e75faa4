"""`samestep launch`: starting and restarting a host's processes."""
