"""What a resume needs beside a checkpoint of Lightning's or Accelerate's: JSON, which names tensors."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from samestep.errors import CheckpointError, Damaged

FORMAT, VERSION = "samestep-progress", 1
# Its entry in a Lightning checkpoint, and its files in an Accelerate folder.
KEY, HEADER, TENSORS = "samestep", "samestep.json", "samestep.safetensors"
# How its text starts.
OPENING = f'{{"format": "{FORMAT}"'


@dataclass
class Progress:
    """docs/checkpoint-format.md describes the fields."""

    step: int
    saved_at: str
    processes: int
    micro_batches: int
    seed: int
    environment: dict[str, Any]
    state: dict[str, Any]
    files: dict[str, Any]
    record: str | None = None

    def to_text(self) -> str:
        document = {"format": FORMAT, "version": VERSION, **vars(self)}
        return json.dumps(document | {"sha256": _checksum(document)})

    @staticmethod
    def from_text(text: str | bytes, place: object) -> "Progress":
        try:
            document = json.loads(text)
            version, checksum = int(document["version"]), document.pop("sha256")
            if document["format"] == FORMAT and version > VERSION:
                raise CheckpointError(
                    f"{place} has format version {version}, and this samestep reads up to version {VERSION}. "
                    "Upgrade samestep."
                )
            if checksum != _checksum(document):
                raise Damaged(f"{place} does not match its checksum")
            return Progress(**{key: document[key] for key in Progress.__annotations__})
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            raise Damaged(f"{place} is cut short, or is not as samestep writes it") from None


def _checksum(document: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document).encode()).hexdigest()
