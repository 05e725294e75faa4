"""A fingerprint of a model's bits."""

import hashlib
from collections.abc import Iterable
from itertools import chain

import torch
from torch import nn

from samestep.step.dtensors import whole
from samestep.weights.layout import as_bytes


def digest(model: nn.Module) -> str:
    """A SHA-256, in hex, over the names, types, shapes and bits of parameters and buffers.

    Of a sharded model it is the same, and every process must call it.
    """
    return digest_tensors(chain(model.named_parameters(), model.named_buffers()))


def digest_tensors(tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    hasher = hashlib.sha256()
    for name, tensor in sorted(tensors, key=lambda entry: entry[0]):
        hasher.update(f"{name}\0{tensor.dtype}\0{tuple(tensor.shape)}\0".encode())
        hasher.update(as_bytes(whole(tensor, "digest").to_dense()).cpu().numpy().data)
    return hasher.hexdigest()
