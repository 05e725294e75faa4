"""Checkpoint files on a local path. Lightning would copy one from /tmp over the last, which a kill tears."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from samestep.lightning.library import part, pl
from samestep.overrides import shadowing
from samestep.runtime import fence
from samestep.runtime.link import confirm_round

_STOCK_LINK = pl.callbacks.ModelCheckpoint._link_checkpoint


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


def fence_links(trainer: Any, cleanup: ExitStack) -> None:
    """`save_last="link"` passes the strategy by, and copies through a link that is in its way."""
    for each in trainer.checkpoint_callbacks if fence.has_hosts() else ():
        if isinstance(each, pl.callbacks.ModelCheckpoint) and each._link_checkpoint is _STOCK_LINK:
            cleanup.enter_context(shadowing(each, _link_checkpoint=_link))


def _link(trainer: Any, target: str, path: str) -> None:
    is_itself = os.path.abspath(target) == os.path.abspath(path)
    if is_itself or _local(trainer.strategy.checkpoint_io, path) is None:
        _STOCK_LINK(trainer, target, path)
        return
    if trainer.is_global_zero:
        fence.link(Path(path), Path(target))
    trainer.strategy.barrier()


def _local(plugin: Any, location: Any) -> Path | None:
    """None for a URL or a device, and for another plugin, which may go by the name or write later."""
    if type(plugin) is not part("plugins.io").TorchCheckpointIO:
        return None
    files, name = fsspec.url_to_fs(str(location))
    is_plain = isinstance(files, LocalFileSystem) and (os.path.isfile(name) or not os.path.exists(name))
    return Path(name) if is_plain else None
