"""A second device type, registered from Python: `agreed_on(2, on_second_device, function, *arguments)`.

Its tensors are plain ones whose memory is the CPU's, and the CPU's kernels compute them. As on a GPU, an
operation that mixes them with CPU tensors raises, so does `numpy()`, backward has a thread of its own,
a forked process cannot touch them, and there is a generator of its own. It counts its memory and the waits
for it, as `torch.cuda` does. It has no streams, autocast or compiler.

PyTorch's registration is experimental and private, and cannot be undone, so call this in a new process.
"""

import os
import sys
import warnings
import weakref
from functools import partial, partialmethod
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from support import strict

NAME = "second"
aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These change what a tensor's memory means, and touch none of it.
_VIEWS = "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"
_WAITS = "_local_scalar_dense", "equal", "nonzero", "masked_select"
_TOTAL = 2**40
_kept = []
_state = SimpleNamespace(pid=None, allocated=0, peak=0, warns=False)


class _Module(_DummyBackendModule):
    default_generators = (torch.Generator(),)

    def init(self):
        pass

    def synchronize(self, device=None):
        pass

    def manual_seed_all(self, seed):
        self.default_generators[0].manual_seed(seed)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return self.default_generators[0].get_state()

    def set_rng_state(self, state, device=None):
        self.default_generators[0].set_state(state)

    def memory_allocated(self, device=None):
        return _state.allocated

    memory_reserved = memory_allocated

    def max_memory_allocated(self, device=None):
        return _state.peak

    def reset_peak_memory_stats(self):
        _state.peak = self.memory_allocated()

    def mem_get_info(self, device=None):
        return _TOTAL - self.memory_allocated(), _TOTAL

    def get_device_properties(self, device=None):
        return SimpleNamespace(name=NAME, total_memory=_TOTAL)

    def set_sync_debug_mode(self, mode):
        _state.warns = mode == "warn"


def on_second_device(function, *args, **kwargs):
    """Under the strict backend. `init(device=NAME)` takes the device, and so does "auto"."""
    _setup_privateuseone_for_python_backend(NAME, _Module())
    _kept.extend(
        (everything := torch.library.Library("_", "IMPL"), some := torch.library.Library("aten", "IMPL"))
    )
    everything.fallback(_compute, "PrivateUse1")
    for name in _VIEWS:
        some.impl(name, partial(getattr(aten, name).default.redispatch, _CPU_KERNEL), "PrivateUse1")
    some.impl("_copy_from", _copy, "PrivateUse1")
    some.impl("convolution_overrideable", partial(_compute, aten.convolution.default), "PrivateUse1")
    some.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")
    torch.Tensor.__deepcopy__ = partialmethod(_deep_copy, torch.Tensor.__deepcopy__)
    os.environ["NCCL_HOSTID"] = os.environ["RANK"]  # So that processes may share the device.
    _defer_errors_in_hooks()
    _state.pid = os.getpid()
    torch.Tensor.pin_memory = lambda self: torch.empty_strided(
        self.shape, self.stride(), dtype=self.dtype
    ).copy_(self)
    torch.__future__.set_swap_module_params_on_conversion(True)  # As on a GPU, `to` keeps the parameters.
    torch.accelerator.set_device_index = torch.accelerator.synchronize = lambda *_: None
    torch.distributed.get_default_backend_for_device = lambda device: "gloo"
    return strict.strictly(function, *args, **kwargs)


def _defer_errors_in_hooks():
    """PyTorch aborts if one unwinds through the guard of a Python device, so they wait for backward's end."""
    errors, register, backward = [], torch.Tensor.register_post_accumulate_grad_hook, torch.autograd.backward

    def guarded(hook, tensor):
        try:
            if not errors:
                hook(tensor)
        except BaseException as error:
            errors.append(error)

    def backward_then_raise(*args, **kwargs):
        backward(*args, **kwargs)
        if errors:
            raise errors.pop()

    torch.Tensor.register_post_accumulate_grad_hook = lambda self, hook: register(
        self, partial(guarded, hook)
    )
    torch.autograd.backward = backward_then_raise


def _alias(tensor, device):
    """The same memory, as a tensor of another device."""
    source = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(source.data_ptr(), device, source.nbytes())
    storage.source = source
    return _point(_blank(tensor.dtype, device), storage, tensor)


def _blank(dtype, device):
    return (
        torch.empty(0, dtype=dtype)
        if device.type == "cpu"
        else torch._C._acc.create_empty_tensor((0,), dtype)
    )


def _point(tensor, storage, like):
    place = like.storage_offset(), like.shape, like.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *place)
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


def _to_cpu(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return (
        _alias(value, torch.device("cpu")) if isinstance(value, torch.Tensor) and not value.is_cpu else value
    )


def _to_device(tensor):
    found = _alias(tensor, torch.device(NAME, 0))
    storage = found.untyped_storage()
    _allocate(storage.nbytes())
    weakref.finalize(storage.source, _allocate, -storage.nbytes())
    return found


def _allocate(size):
    _state.allocated += size
    _state.peak = max(_state.peak, _state.allocated)


def _use(*, waits):
    if os.getpid() != _state.pid:
        raise RuntimeError(f"Cannot re-initialize {NAME} in forked subprocess.")
    if waits and _state.warns:
        frame = sys._getframe()
        while frame.f_back and frame.f_globals["__name__"].startswith((__name__, "torch.")):
            frame = frame.f_back
        message = "called a synchronizing operation"
        warnings.warn_explicit(message, UserWarning, frame.f_code.co_filename, frame.f_lineno)


def _copy(source, target, non_blocking=False):
    _use(waits=source.is_cpu != target.is_cpu and not non_blocking)
    _to_cpu(target).copy_(_to_cpu(source))
    return target


def _deep_copy(tensor, plain, memo):
    """The plain one needs an allocator, which Python cannot register."""
    return (
        plain(tensor, memo) if tensor.is_cpu else tensor.detach().clone().requires_grad_(tensor.requires_grad)
    )


def _convolution_backward(gradient, inputs, weight, *rest):
    return _compute(aten.convolution_backward.default, gradient, inputs, weight, [len(weight)], *rest)


def _as_tensor(value):
    """The dispatcher has turned a wrapped number back into a number."""
    return torch.from_numpy(np.array(value)) if isinstance(value, int | float) else value


def _compute(operation, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    indexes = "index.Tensor" in operation.name() or "index_put" in operation.name()
    if any(tensor.is_cpu and tensor.dim() for tensor in (tensors[:1] if indexes else tensors)):
        raise RuntimeError(f"Expected all tensors of {operation} to be on {NAME}:0, but found one on the cpu")
    _use(waits=operation.overloadpacket.__name__ in _WAITS or (indexes and any(t.is_cpu for t in tensors)))
    originals = {}

    def lend(value):
        lent = _to_cpu(value)
        if isinstance(value, torch.Tensor) and not value.numel() and not value.is_cpu:
            lent = torch.empty(value.shape, dtype=value.dtype)  # An output, which the kernel may grow.
        originals[id(lent)] = value
        return lent

    def take_back(value):
        if not isinstance(value, torch.Tensor):
            return value
        if (original := originals.get(id(value))) is None:
            return _to_device(value)
        if original.shape != value.shape:
            _point(original, _to_device(value).untyped_storage(), value)
        return original

    args, kwargs = tree_map(lend, (args, kwargs))
    if not torch._C._should_allow_numbers_as_tensors(operation.overloadpacket.__name__):
        kinds = (str(argument.type) for argument in operation._schema.arguments)
        args = [
            _as_tensor(value) if kind == "Tensor" else value for value, kind in zip(args, kinds, strict=False)
        ]
    if torch.Tag.nondeterministic_seeded not in operation.tags:
        return tree_map(take_back, operation(*args, **kwargs))
    own, state = _Module.default_generators[0], torch.get_rng_state()
    torch.set_rng_state(own.get_state())
    try:
        return tree_map(take_back, operation(*args, **kwargs))
    finally:
        own.set_state(torch.get_rng_state())
        torch.set_rng_state(state)
