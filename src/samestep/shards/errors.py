"""What goes wrong with shards."""


class ShardError(ValueError):
    """A shard cannot be read. Never skipped, since another host or another day might read it."""


class MissingShardError(ShardError, FileNotFoundError):
    """A shard is not where it was said to be."""


class DecodeError(ValueError):
    """The user's transform failed on a sample."""


def shown(url: str) -> str:
    """A URL without the password or the signature that it may carry."""
    scheme, separator, rest = url.partition("://")
    if not separator or not scheme.startswith("http"):
        return url
    host, slash, path = rest.partition("?")[0].partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"
