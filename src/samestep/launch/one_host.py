"""The elastic agent's rendezvous for a job on one host. PyTorch's own listen on every interface."""

import uuid

from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousInfo, RendezvousStoreInfo

from samestep.launchers.placement import LOOPBACK
from samestep.runtime.join.rendezvous import serve_store

_TIMEOUT_SECONDS = 600


class OneHost(RendezvousHandler):
    def __init__(self) -> None:
        self._run_id = uuid.uuid4().hex

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> RendezvousInfo:
        """Each start gets a new store, so that none reads an earlier one's keys."""
        self._store = store = serve_store(LOOPBACK, _TIMEOUT_SECONDS)
        return RendezvousInfo(store, 0, 1, RendezvousStoreInfo(LOOPBACK, store.port))

    def get_backend(self) -> str:
        return "samestep"

    def get_run_id(self) -> str:
        return self._run_id

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def shutdown(self) -> bool:
        return True
