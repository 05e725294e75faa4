"""How `verify` and `replay` keep an unmodified script away from its real output."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from samestep.checkpoint.checkpoints import Checkpoints
    from samestep.checkpoint.options import Options

# Both are None in an ordinary run.
scratch: Path | None = None
adjust: "Callable[[Checkpoints, Options], Options] | None" = None


def output_path(path: str | os.PathLike[str]) -> str:
    """`path` itself, or a stand-in for it that lasts through `verify`'s kill and resume."""
    path = os.fspath(path)
    if scratch is None:
        return path
    folder = scratch / hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    return str(folder / f"output{Path(path).suffix}")
