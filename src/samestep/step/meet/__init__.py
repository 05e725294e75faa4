"""Micro-batches as ranks: `torch.distributed` in a pass, and the meetings that its collectives are."""
