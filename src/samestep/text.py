"""Keeps users' text from steering a terminal."""


def printable(text: str) -> str:
    """With control characters, line breaks too, spelled out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
