"""Reads, names and restores what users' objects hold, and runs none of their code to do so."""
