"""Signals that ask a job to save and stop, and ending with a parent."""
