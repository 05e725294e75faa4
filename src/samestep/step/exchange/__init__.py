"""Buckets, and their routes between processes."""
