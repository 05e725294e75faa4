"""What goes wrong with checkpoints and weight files."""

from samestep.text import PrintableError


class CheckpointError(PrintableError, RuntimeError):
    """A checkpoint cannot be saved or resumed."""


class Damaged(CheckpointError):
    """A file is missing, or is not what was written. An earlier checkpoint may still serve."""
