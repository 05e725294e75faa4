"""Makes what the script sets in its data code count from the next batch, in workers and after a resume."""

from collections.abc import Mapping
from typing import Any

from samestep.loading.feed import Feed
from samestep.loading.state.settings import DataSettings, Saved
from samestep.runtime.promise import Promise

_SAMPLER = "sampler"


class ScriptChanges:
    """The loader runs data code inside `with` this, so that all other changes are the script's.

    Values are saved. Of other changes, such as a new transform, a micro-batch's digest is.
    """

    def __init__(self, roots: Mapping[str, Any], sampler: Any, promise: Promise) -> None:
        self._settings, self._promise = DataSettings({**roots, _SAMPLER: sampler}), promise
        # The feeds whose workers have the data code as it is now.
        self._fresh: list[Feed] = []
        # The changes that could not be saved, with a micro-batch and its digest.
        self._proof: dict[str, Any] | None = None
        self._is_from_checkpoint = False

    def names(self) -> set[Any]:
        return self._settings.names

    def __enter__(self) -> None:
        self._look()

    def __exit__(self, *_: object) -> None:
        self._settings.accept()

    def forget(self) -> None:
        self._look()
        self._settings.forget()

    def refresh(self, feed: Feed) -> None:
        if feed not in self._fresh:
            feed.refresh()
            self._fresh.append(feed)

    def verify(self, feed: Feed) -> None:
        """At the first batch after a resume, refuses a script that has not repeated an unsaved change."""
        if (proof := self._proof) is None or not self._is_from_checkpoint:
            return
        with self:
            self.refresh(feed)
            is_repeated = self._settings.has_set(proof["names"])
            if not (is_repeated or (proof["probe"] and feed.probe(proof["probe"]) == proof["digest"])):
                self._promise.refuse(
                    "lost-state",
                    f"Before the checkpoint, the script changed {', '.join(proof['names'][:4])}, which "
                    "cannot be saved, and the resumed script has not, so its data is not what it was. Set it "
                    "in every epoch, as under `if epoch >= 5:`, or in the dataset's set_epoch.",
                )
        self._proof, self._is_from_checkpoint = None, False

    def values(self) -> Saved:
        self._look()
        return self._settings.changed()[0]

    def put_back(self, values: Saved) -> None:
        self._look()
        self._settings.load(values, only=True)
        self._fresh = []

    def save(self, feed: Feed) -> dict[str, Any]:
        self._look()
        values, others = self._settings.changed()
        if others and self._proof is None:
            self.refresh(feed)
            probe = feed.latest_probe()
            # With nothing to compare, an object that is not called may be one that the data code opened.
            names = [name for name, value in others.items() if probe is not None or callable(value)]
            digest = "" if probe is None else feed.probe(probe)
            self._settings.accept()
            self._proof = {"names": names, "probe": probe, "digest": digest} if names else None
        return {key: part for key, part in (("settings", values), ("unsaved", self._proof)) if part}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._look()
        if "settings" in state:
            self._settings.load(state["settings"])
            self._fresh = []
        self._proof = state.get("unsaved")
        self._is_from_checkpoint = self._proof is not None

    def _look(self) -> None:
        if (paths := self._settings.look()) and not all(path.startswith(_SAMPLER) for path in paths):
            self._fresh = []
            self._proof = self._proof if self._is_from_checkpoint else None
