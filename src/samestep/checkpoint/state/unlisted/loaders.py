"""Saves and restores the loaders whose batches a listed `Step` takes, as if they were listed."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from samestep.checkpoint.state.position import StepCounter
from samestep.loading.batch import Batch, local_batch_of
from samestep.loading.loader import Loader, changed_data, fingerprints_of, history_of, identity_of, probes_of
from samestep.runtime.promise import Promise

_WAY_OUT = "Build the Loader before Checkpoints and list it there, and take the loop's position from it."


class UnlistedLoaders:
    """One that was there when `Checkpoints` was built is restored. One built later can only be checked."""

    def __init__(self, listed: Collection[Loader], objects: Iterable[tuple[str, Any]]) -> None:
        self._listed = {id(identity_of(loader)) for loader in listed}
        self._found = {
            name: item
            for name, item in objects
            if issubclass(type(item), Loader) and id(identity_of(item)) not in self._listed
        }
        self._names = {id(identity_of(loader)): name for name, loader in self._found.items()}
        # Before anything is read, and only where one of them is sure to be trained on.
        self._fingerprints = (
            {} if listed else {name: fingerprints_of(loader) for name, loader in self._found.items()}
        )
        self.restored: dict[str, Loader] = {}
        self._used: dict[str, StepCounter] = {}
        # The batches that the loop passes over before it trains on one.
        self._leads: dict[str, int] = {}
        # Until a loader's first step: its seeks so far, and its step.
        self._starts = {name: history_of(loader).latest.order() for name, loader in self._found.items()}
        # The identities and steps of the first and the latest of the others, in this run and the saved one.
        self._later: list[tuple[Mapping[str, object], int]] = []
        self._behind: list[tuple[Mapping[str, object] | None, int]] = []

    def state_dict(self) -> dict[str, Any]:
        """It may be a joint call."""
        states = {}
        for name, counter in self._used.items():
            loader, ahead = self._found[name], counter.look()
            states[name] = {
                "identity": dict(identity_of(loader)),
                "marks": self._fingerprints.get(name, {}),
                "witness": probes_of(loader),
                "lead": self._leads.get(name, 0),
                "state": ahead[name] if name in ahead else loader.state_dict(),
            }
        later = [(identity and dict(identity), step) for identity, step in self._later or self._behind]
        return {"states": states, "later": later}

    def load(self, saved: Mapping[str, Any], allowed: Collection[str]) -> Iterator[str]:
        """Yields how each differs from the saved run's."""
        self._behind = list(saved["later"])
        for name, entry in saved["states"].items():
            twins = [each for each, loader in self._found.items() if identity_of(loader) == entry["identity"]]
            if name not in twins and len(twins) == 1:
                name = twins[0]  # The variable has been renamed.
            if (loader := self._found.get(name)) is None:
                self._behind.append((entry["identity"], entry["state"]["step"]))
                continue
            now = identity_of(loader)
            for fact, then in entry["identity"].items():
                if now.get(fact, then) != then and fact not in allowed:
                    yield f"{fact} was {then} and is now {now[fact]}"
            loader.load_state_dict(entry["state"])
            for part in (
                changed_data(loader, entry["marks"], entry["witness"]) if name in self._fingerprints else ()
            ):
                yield f"{part} was {entry['marks'][part]} and is now {self._fingerprints[name][part]}"
            self._leads[name], self._starts[name] = entry["lead"], history_of(loader).latest.order()
            self.restored[name] = loader

    def resumed(self, objects: Mapping[str, Any]) -> None:
        """All of `objects` have been loaded."""
        for name, loader in self.restored.items():
            self._used[name] = StepCounter({name: loader}, None, has_step=True, objects=objects)

    def look(self) -> None:
        """At `maybe_save`."""
        for counter in self._used.values():
            counter.look(in_loop=True)

    def before_step(self, batch: Batch, promise: Promise) -> None:
        local_batch = local_batch_of(batch)
        if id(local_batch.identity) in self._listed or local_batch.after is None:
            return
        name = self._names.get(id(local_batch.identity))
        if name in self._starts:
            seeks, start = self._starts.pop(name)
            passed = batch.step - start if local_batch.after.seeks == seeks else 0
            if passed > self._leads.setdefault(name, passed):
                promise.refuse(
                    "lost-state",
                    f"Checkpoints has moved {name} to step {start}, and the loop then passed over {passed} "
                    "more batches. Drop the code that skips them.",
                )
        if name not in self._used:
            for identity, step in self._behind:
                if identity in (None, local_batch.identity) and batch.step < step:
                    promise.refuse(
                        "lost-state",
                        f"The resumed run starts its data again, at the batch of step {batch.step}, since "
                        f"its Loader is not in the checkpoint. {_WAY_OUT}",
                    )
            self._behind = [entry for entry in self._behind if entry[0] not in (None, local_batch.identity)]

    def after_step(self, batch: Batch) -> None:
        local_batch = local_batch_of(batch)
        if id(local_batch.identity) in self._listed or local_batch.after is None:
            return
        if (name := self._names.get(id(local_batch.identity))) is None:
            first = [entry for entry in self._later[:1] if entry[0] != local_batch.identity]
            self._later = [*first, (local_batch.identity, batch.step + 1)]
            return
        if name not in self._used:
            self._used[name] = StepCounter({name: self._found[name]}, None, has_step=True)
        self._used[name].trained_on(batch)
