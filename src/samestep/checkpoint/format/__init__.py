"""What a checkpoint's files hold, and how older ones are read."""
