"""What goes wrong with shards."""


class ShardError(ValueError):
    """A shard cannot be read. Never skipped, since another host or another day might read it."""


class MissingShardError(ShardError, FileNotFoundError):
    """A shard is not where it was said to be."""


class DecodeError(ValueError):
    """The user's transform failed on a sample."""


def blames_sample(error: BaseException) -> bool:
    """False if another host or another day might read the sample: skipping it would change the bits."""
    # Pillow's errors for a damaged image are OSErrors too, but have no errno.
    system = isinstance(error, OSError) and error.errno is not None
    outside = ShardError | MemoryError | ImportError | ConnectionError | TimeoutError | FileNotFoundError
    return not (system or isinstance(error, outside))


def shown(url: str) -> str:
    """A URL without the password or the signature that it may carry."""
    scheme, separator, rest = url.partition("://")
    if not separator or not scheme.startswith("http"):
        return url
    host, slash, path = rest.partition("?")[0].partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"
