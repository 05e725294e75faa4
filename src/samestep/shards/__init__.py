"""Samples on disk and in object stores: tar shards, their index and staging. Imports no torch."""
