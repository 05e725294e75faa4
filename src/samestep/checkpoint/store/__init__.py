"""The folder that holds checkpoints, local or remote."""
