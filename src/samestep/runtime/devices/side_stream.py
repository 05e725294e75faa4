"""A second queue on the device, for work that waits for other processes while compute goes on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


class SideStream:
    """On a device without streams, the work just runs. What it touches must outlive it."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.Stream(device, priority=-1) if device.type in ("cuda", "xpu") else None

    @contextmanager
    def following(self) -> Iterator[None]:
        """The block's work comes after the compute queued so far, and holds up none that is queued later."""
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.accelerator.current_stream())
        with self._stream:
            yield

    def finish(self, wait: Callable[[Callable[[], None]], None]) -> None:
        """Block until all is done. What remains after this process's own compute goes through `wait`."""
        if self._stream is not None:
            torch.accelerator.current_stream().record_event().synchronize()
            wait(self._stream.record_event().synchronize)
