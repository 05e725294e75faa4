"""Checkpoint files on a local path. Lightning would copy one from /tmp over the last, which a kill tears."""

import os
from pathlib import Path
from typing import Any

from samestep.lightning.library import part
from samestep.runtime import fence
from samestep.runtime.link import confirm_round
from samestep.storage import Storage


def save(plugin: Any, checkpoint: dict[str, Any], location: Any, options: Any) -> None:
    if (path := _local(plugin, location)) is None:
        confirm_round()
        plugin.save_checkpoint(checkpoint, location, storage_options=options)
        return
    with fence.replacing(path) as staged:
        plugin.save_checkpoint(checkpoint, str(staged), storage_options=options)


def remove(plugin: Any, location: Any) -> None:
    if (path := _local(plugin, location)) is not None and fence.has_hosts() and path.is_file():
        fence.remove(path)
        return
    confirm_round()
    plugin.remove_checkpoint(location)


def _local(plugin: Any, location: Any) -> Path | None:
    """None for a URL or a device, and for another plugin, which may go by the name or write later."""
    is_stock = type(plugin) is part("plugins.io").TorchCheckpointIO
    path = Storage(location).local if is_stock and isinstance(location, str | os.PathLike) else None
    return path if path is not None and (path.is_file() or not path.exists()) else None
