"""A heartbeat beside the training loop, so that a job that goes wrong says who and where, and ends."""
