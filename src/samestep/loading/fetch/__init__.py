"""The making of one micro-batch."""
