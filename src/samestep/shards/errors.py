"""What goes wrong with shards."""

from samestep.text import PrintableError


class ShardError(PrintableError, ValueError):
    """A shard cannot be read. Never skipped, since another host or another day might read it."""


class MissingShardError(ShardError, FileNotFoundError):
    """A shard is not where it was said to be."""


class RefusedError(ShardError):
    """The server does not accept the credentials or the signature."""


class DecodeError(PrintableError, ValueError):
    """The user's transform failed on a sample."""


def blames_sample(error: BaseException) -> bool:
    """False if another host or another day might read the sample: skipping it would change the bits."""
    # Pillow's errors for a damaged image are OSErrors too, but have no errno.
    system = isinstance(error, OSError) and error.errno is not None
    outside = ShardError | MemoryError | ImportError | ConnectionError | TimeoutError | FileNotFoundError
    return not (system or isinstance(error, outside))
