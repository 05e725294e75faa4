"""What goes wrong with checkpoints."""


class CheckpointError(RuntimeError):
    """A checkpoint cannot be saved or resumed."""


class Damaged(CheckpointError):
    """A file is missing, or is not what was written. An earlier checkpoint may still serve."""
