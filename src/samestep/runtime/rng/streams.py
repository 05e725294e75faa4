"""The global random generators of torch, NumPy and Python, keyed by what is being drawn."""

import ctypes
import random
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import TracebackType
from typing import Any, Self

import numpy as np
import torch

from samestep.order.seeds import derive_bytes
from samestep.runtime.rng.generators import OwnGenerators, get_state, set_state

_CPU = torch.device("cpu")
_WORD = np.dtype("<u4")
# In the state of torch's CPU generator, the Mersenne Twister's 624 words follow a 24-byte header
# and take 8 bytes each.
_TWISTER_WORDS = 624
_TWISTER_OFFSET = 24
# NumPy's has 4 bytes for each word, and 4 for the position.
_NUMPY_TWISTER_BYTES = 4 * (_TWISTER_WORDS + 1)


class Streams:
    """Lends the global generators to a `with` block, and puts the user's own streams back after it.

    Attributes:
        seed: What every stream is derived from.
        own: Generators of the user's code, which are lent and keyed too. Set it outside the block.
    """

    def __init__(self, seed: int, device: torch.device = _CPU, own: OwnGenerators | None = None) -> None:
        self.seed, self.own = seed, own
        self._device_generator = _default_generator(device)
        self._generators = [torch.default_generator]
        if self._device_generator is not None:
            self._generators.append(self._device_generator)
        self._torch_state = torch.Generator().manual_seed(0).get_state()
        self._twister = _twister_in(self._torch_state) if _knows_torch_layout() else None

    def __enter__(self) -> Self:
        self._restore = self._save_globals()
        if self.own is not None:
            self.own.__enter__()
        return self

    def set_aside(self) -> Callable[[], None]:
        """In the block. Returns what puts every generator back where it is now."""
        restore, generators = self._save_globals(), list(self.own.generators.values()) if self.own else []
        states = list(map(get_state, generators))

        def put_back() -> None:
            restore()
            for generator, state in zip(generators, states, strict=True):
                set_state(generator, state)

        return put_back

    def key(self, purpose: str, *position: int) -> None:
        """Start every generator on the stream for this purpose and position."""
        if self.own is not None:
            self.own.key(self.seed, purpose, *position)
        material = derive_bytes(4 * (_TWISTER_WORDS + 10), self.seed, purpose, *position)
        words = np.frombuffer(material, _WORD)
        random.seed(int.from_bytes(material[:16], "little"))
        np.random.seed(words[4:8])
        if self._device_generator is not None:
            self._device_generator.manual_seed(int.from_bytes(material[32:40], "little"))
        if self._twister is None:
            torch.default_generator.manual_seed(int.from_bytes(material[40:48], "little"))
            return
        # The whole state, since `manual_seed` keeps 32 bits and streams would collide in a long run.
        self._twister[:] = words[10:]
        torch.default_generator.set_state(self._torch_state)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self.own is not None:
            self.own.__exit__()
        self._restore()

    def _save_globals(self) -> Callable[[], None]:
        python, restore_numpy = random.getstate(), _save_numpy()
        states = [(generator, generator.get_state()) for generator in self._generators]

        def restore() -> None:
            random.setstate(python)
            restore_numpy()
            for generator, state in states:
                generator.set_state(state)

        return restore


def global_states(device: torch.device) -> dict[str, Any]:
    """The global generators, as the user's own loop draws from them."""
    version, words, gauss = random.getstate()
    streams = {
        "python": (version, np.array(words, dtype=np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
        "cpu": torch.get_rng_state(),
    }
    generator = _default_generator(device)
    return streams if generator is None else streams | {device.type: generator.get_state()}


def restore_global_states(streams: Mapping[str, Any], device: torch.device) -> None:
    version, words, gauss = streams["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(streams["numpy"])
    torch.set_rng_state(streams["cpu"])
    if (generator := _default_generator(device)) is not None and device.type in streams:
        generator.set_state(streams[device.type])


def _twister_in(state: torch.Tensor) -> Any:
    return state.numpy()[_TWISTER_OFFSET:][: 8 * _TWISTER_WORDS].view(np.uint64)


@cache
def _knows_torch_layout() -> bool:
    """torch and `RandomState` seed a Mersenne Twister alike, so its words must be where we write."""
    state = torch.Generator().manual_seed(1).get_state()
    expected = np.random.RandomState(1).get_state(legacy=False)["state"]["key"]
    if len(state) >= _TWISTER_OFFSET + 8 * _TWISTER_WORDS and np.array_equal(_twister_in(state), expected):
        return True
    warnings.warn(
        f"PyTorch {torch.__version__} lays out its generator's state in a new way, so samestep keys it with "
        "manual_seed. Runs repeat, but on other random streams than under earlier builds.",
        stacklevel=3,
    )
    return False


@cache
def _knows_numpy_layout() -> bool:
    generator = np.random.MT19937(1)
    state: Any = generator.state["state"]
    expected = np.array([*state["key"], state["pos"]], dtype=np.uint32).tobytes()
    return ctypes.string_at(generator.ctypes.state_address, _NUMPY_TWISTER_BYTES) == expected


def _save_numpy() -> Callable[[], None]:
    """Returns what restores the global generator.

    `get_state` and `set_state` go word by word, which costs a small model a tenth of its step.
    """
    generator = np.random.mtrand.get_bit_generator()
    if type(generator) is not np.random.MT19937 or not _knows_numpy_layout():
        return partial(np.random.set_state, np.random.get_state(legacy=False))
    address = generator.ctypes.state_address
    words = ctypes.string_at(address, _NUMPY_TWISTER_BYTES)
    # Normal values come in pairs. One that takes no words was the second of the user's last pair.
    spare = np.random.standard_normal()
    has_spare = ctypes.string_at(address, _NUMPY_TWISTER_BYTES) == words

    def restore() -> None:
        ctypes.memmove(address, words, len(words))
        np.random.mtrand.set_bit_generator(generator)  # Forgets any spare value.
        if has_spare:
            np.random.set_state({**generator.state, "has_gauss": 1, "gauss": spare})

    return restore


def _default_generator(device: torch.device) -> torch.Generator | None:
    """Addressed directly: `torch.manual_seed` visits every accelerator, which is slow."""
    if device.type == "cpu":
        return None
    if device.type == "mps":
        return torch.mps._get_default_mps_generator()
    module = torch.get_device_module(device)
    module.init()
    generator: torch.Generator = module.default_generators[device.index]
    return generator
