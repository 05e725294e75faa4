"""The `samestep` command: argument parsing and display only."""
