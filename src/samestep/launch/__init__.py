"""Starting one host's processes: `samestep launch` for a script, and `spawn` for a function."""
