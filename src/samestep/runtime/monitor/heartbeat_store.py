"""The heartbeat's keys in the job's store. No call here blocks for long, even if the store is stopped."""

import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeVar

import torch.distributed as dist

from samestep.runtime.monitor.blame import Diagnosis
from samestep.runtime.monitor.status import Status

T = TypeVar("T")

_PATIENCE_SECONDS = 1.0
_NOTHING = "null"
_NOTICES = ["verdict", "warning", "departure"]


class StoreUnreachable(Exception):
    """The store did not answer in time."""


@dataclass
class Notices:
    verdict: Diagnosis | None
    warning: Diagnosis | None
    # The first process to close its run.
    departure: Status | None
    first_rank: Status
    next_rank: Status


class HeartbeatStore:
    """Every process must have built its own before any uses it."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._watched = [*_NOTICES, "status/0", f"status/{(rank + 1) % size}"]
        for notice in _NOTICES if rank == 0 else ():
            store.set(notice, _NOTHING)
        store.compare_set(f"status/{rank}", "", _encode(Status(rank)))
        self._requests: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._last: Future[Any] | None = None
        self._thread = threading.Thread(target=self._serve_requests, name="samestep-store", daemon=True)
        self._thread.start()

    def beat(self, status: Status) -> Notices:
        """Two requests of a fixed size, however large the job."""

        def request() -> list[bytes]:
            self._store.set(f"status/{self._rank}", _encode(status))
            return self._store.multi_get(self._watched)

        verdict, warning, departure, first, following = map(json.loads, self._ask(request))
        return Notices(
            verdict and Diagnosis(**verdict),
            warning and Diagnosis(**warning),
            departure and Status(**departure),
            Status(**first),
            Status(**following),
        )

    def everyone(self) -> list[Status]:
        keys = [f"status/{rank}" for rank in range(self._size)]
        return [Status(**json.loads(text)) for text in self._ask(lambda: self._store.multi_get(keys))]

    def take_task(self, task: str) -> bool:
        """True for one of the processes that ask."""
        own = str(self._rank)
        return self._ask(lambda: self._store.compare_set(f"task/{task}", "", own)) == own.encode()

    def propose_verdict(self, diagnosis: Diagnosis) -> Diagnosis:
        """The job's one verdict, which is the first that any process reaches."""
        text = self._ask(lambda: self._store.compare_set("verdict", _NOTHING, _encode(diagnosis)))
        return Diagnosis(**json.loads(text))

    def warn(self, diagnosis: Diagnosis) -> None:
        self._ask(lambda: self._store.set("warning", _encode(diagnosis)))

    def depart(self, status: Status, patience: float) -> None:
        def request() -> None:
            self._store.set(f"status/{self._rank}", _encode(status))
            self._store.compare_set("departure", _NOTHING, _encode(status))

        self._last = None  # Queue it behind a late beat: without a goodbye, this process would seem to die.
        self._ask(request, patience)

    def count(self, name: str, amount: int) -> int:
        return self._ask(lambda: self._store.add(name, amount))

    def close(self) -> None:
        self._requests.put(None)
        self._thread.join(_PATIENCE_SECONDS)

    def _ask(self, request: Callable[[], T], patience: float = _PATIENCE_SECONDS) -> T:
        if self._last is not None and not self._last.done():
            raise StoreUnreachable
        self._last = answer = Future[T]()
        self._requests.put((request, answer))
        try:
            return answer.result(patience)
        except (TimeoutError, RuntimeError):
            raise StoreUnreachable from None

    def _serve_requests(self) -> None:
        # Not an executor's thread, which Python would wait for at exit.
        for request, answer in iter(self._requests.get, None):
            try:
                answer.set_result(request())
            except RuntimeError as error:
                answer.set_exception(error)


def _encode(record: Status | Diagnosis) -> str:
    return json.dumps(vars(record))
