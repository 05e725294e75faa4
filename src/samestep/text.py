"""Keeps users' text from steering a terminal."""


def printable(text: str) -> str:
    """With control characters, line breaks too, spelled out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def printable_lines(text: object) -> str:
    """With control characters spelled out, and lines and tabs kept."""
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in str(text).split("\n"))


class PrintableError(Exception):
    """For errors whose messages hold names from files, folders or variables."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())
