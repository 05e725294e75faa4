"""Between checkpoints and files that need no samestep."""
