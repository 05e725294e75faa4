"""Checkpoints in the memory of the launchers, each host's share on the next host too."""
