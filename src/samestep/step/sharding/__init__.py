"""Models whose weights are divided among the processes, on FSDP2."""
