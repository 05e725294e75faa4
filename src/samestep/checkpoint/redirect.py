"""How `verify` and `replay` keep an unmodified script away from its real output."""

import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.checkpoint.store.options import Options


@dataclass(frozen=True)
class Opened:
    """What they may know of one of the script's `Checkpoints`."""

    options: Options
    # Its `Step`s, by their names in the checkpoint and the record.
    steps: Mapping[str, Any]
    resumed_from: int | None
    wait: Callable[[], None]


# All are None in an ordinary run.
# For a script that counts its micro-batches by its processes: from that count, the one for all of the runs.
micro_batches: Callable[[int], int] | None = None
scratch: Path | None = None
# The step that `replay` takes apart.
replayed: int | None = None
adjust: Callable[[Options], Options] | None = None
on_open: Callable[[Opened], None] | None = None


def output_path(path: str | os.PathLike[str]) -> str:
    """`path` itself, or a stand-in for it that lasts through `verify`'s kill and resume."""
    path = os.fspath(path)
    if scratch is None:
        return path
    folder = scratch / hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    return str(folder / f"output{Path(path).suffix}")
