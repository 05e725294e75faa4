"""The JSON file that describes a checkpoint, and whose presence publishes it."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, TypedDict, get_origin

from samestep import migrations
from samestep.checkpoint.format.divergence import DivergenceDetector
from samestep.checkpoint.store.folder import MANIFEST, Folder, Slot, part_name
from samestep.errors import CheckpointError, Damaged

FORMAT = "samestep-checkpoint"
VERSION = 1
# The path of a file beside a checkpoint, which cannot lead out of the folder.
BESIDE = re.compile(r"(\w[\w .+=-]*/)*\w[\w .+=-]*\.safetensors")


class Part(TypedDict):
    """One process's safetensors file."""

    bytes: int
    sha256: str
    tensors: list[str]


@dataclass
class Manifest:
    """docs/checkpoint-format.md describes the fields."""

    step: int
    saved_at: str
    processes: int
    environment: dict[str, Any]
    objects: dict[str, dict[str, Any]]
    random: list[Any]
    files: dict[str, Part]
    trend: dict[str, Any]
    unlisted: dict[str, Any]
    ranks: list[Any]
    beside: dict[str, Any]

    def all_files(self, slot: Slot) -> dict[str, Any]:
        """By their paths in the folder, with the `bytes` and the `sha256` of each."""
        parts = {f"{slot}/{name}": part for name, part in self.files.items()}
        return {**parts, **self.beside.get("files", {})}

    def to_bytes(self) -> bytes:
        document = {"format": FORMAT, "version": VERSION, **vars(self)}
        return _compact(document | {"sha256": _checksum(document)}) + b"\n"


def read_manifest(folder: Folder, slot: Slot) -> Manifest:
    name = f"{slot}/{MANIFEST}"
    try:
        document = json.loads(folder.read(name))
        kind, version = document["format"], int(document["version"])
    except FileNotFoundError:
        raise Damaged(f"{folder.show(name)} is missing") from None
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise Damaged(f"{folder.show(name)} is cut short or is no manifest") from None
    checksum = document.pop("sha256", None)
    if kind == FORMAT and version > VERSION and not _has_flipped_version(document, checksum):
        raise CheckpointError(
            f"{folder.show(slot)} has format version {version}, and this samestep reads up to version "
            f"{VERSION}. Upgrade samestep."
        )
    if checksum != _checksum(document):
        raise Damaged(f"{folder.show(name)} does not match its checksum")
    try:
        document = migrations.manifest(document)
        manifest = Manifest(**{key: document[key] for key in Manifest.__annotations__})
        problem = _problem(manifest)
    except (LookupError, TypeError, AttributeError):
        problem = "a field is missing or of the wrong kind"
    if problem:  # Not `Damaged`, which would be passed over and pruned: no accident leaves a right checksum.
        raise CheckpointError(f"{folder.show(name)} is not as samestep writes it: {problem}.")
    return manifest


def _problem(manifest: Manifest) -> str | None:
    for name, annotation in Manifest.__annotations__.items():
        kind: Any = get_origin(annotation) or annotation
        if type(getattr(manifest, name)) is not kind:
            return f"its {name} is no {kind.__name__}"
    if not 0 < manifest.processes == len(manifest.files) == len(manifest.random):
        return "its files and generators are not one for each process"
    if len(manifest.ranks) not in (0, manifest.processes):
        return "its ranks are not one for each process"
    DivergenceDetector(manifest.trend, None)  # It raises for a field of the wrong kind.
    for rank, (name, part) in enumerate(manifest.files.items()):
        if name != part_name(rank):
            return f"it names the file {name!r:.80} in place of {part_name(rank)}"
        values = part["bytes"], part["sha256"], part["tensors"], *part["tensors"]
        if list(map(type, values)) != [int, str, list, *[str] * len(part["tensors"])]:
            return f"its entry for {name} is malformed"
    if not _is_well_formed(manifest.beside):
        return "its entry for the files beside it is malformed"
    if not manifest.objects or any({"identity", "state"} - each.keys() for each in manifest.objects.values()):
        return "an object lacks its identity or its state"
    return None


def _is_well_formed(beside: dict[str, Any]) -> bool:
    files, entries = beside.get("files", {}), beside.get("tensors", {}).values()
    return all(
        BESIDE.fullmatch(path) and (type(facts["bytes"]), type(facts["sha256"])) == (int, str)
        for path, facts in files.items()
    ) and all(entry["places"] and all(place[0] in files for place in entry["places"]) for entry in entries)


def _has_flipped_version(document: dict[str, Any], checksum: object) -> bool:
    """A later format may have another checksum, and what counts as damaged is pruned, so this takes proof."""
    return any(
        (known ^ int(document["version"])).bit_count() == 1
        and checksum == _checksum(document | {"version": known})
        for known in range(1, VERSION + 1)
    )


def check_files(folder: Folder, slot: Slot, manifest: Manifest, share: slice) -> None:
    for name, written in list(manifest.all_files(slot).items())[share]:
        path = folder.show(name)
        try:
            size, checksum = folder.measure(name)
        except FileNotFoundError:
            raise Damaged(f"{path} is missing") from None
        if size != written["bytes"]:
            raise Damaged(f"{path} has {size} bytes, and {written['bytes']} were written")
        if checksum != written["sha256"]:
            raise Damaged(f"{path} does not match its checksum")


def _compact(document: dict[str, Any]) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def _checksum(document: dict[str, Any]) -> str:
    return hashlib.sha256(_compact(document)).hexdigest()
