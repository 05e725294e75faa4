"""Turns the data order into micro-batches on the device."""
