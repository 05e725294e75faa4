"""The processes that fetch ahead of the loop."""
