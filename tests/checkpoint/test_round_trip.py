"""What saves loads unchanged, and what would not is refused."""

import json
from collections import OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch import nn

import samestep as ss
from samestep.checkpoint.format.manifest import read_manifest
from samestep.checkpoint.format.values import Encoder, decode
from samestep.checkpoint.store.folder import Folder, Slot
from samestep.errors import CheckpointError, Damaged
from samestep.weights.layout import DTYPES
from support.box import Box


def all_of(value):
    """Equal only for values with the same types and bits."""
    kind = type(value)
    if kind is np.ma.MaskedArray:
        return kind, *map(all_of, (value.data, value.mask, value.fill_value, value.hardmask))
    if isinstance(value, np.ndarray | np.generic) and value is not np.ma.masked:
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().resolve_conj().resolve_neg()
        data = dense.new_empty(dense.numel()).copy_(dense.flatten()).view(torch.uint8).tolist()
        coalesced = value.is_sparse and value.is_coalesced()
        return kind, value.dtype, value.shape, value.layout, value.requires_grad, coalesced, data
    if isinstance(value, dict | list | tuple | deque):
        return kind, list(map(all_of, value.items() if isinstance(value, dict) else value))
    return kind, hex(value) if kind is int else ascii(value)


def test_odd_values_come_back_from_a_checkpoint(tmp_path, run):
    waves = torch.tensor([1 + 2j, 3 - 4j])
    values = [
        np.str_(""),
        np.bytes_(b""),
        np.str_("a\0"),
        np.bytes_(b"\0"),
        np.array([""]),
        np.zeros(0, "U3"),
    ]
    values += [np.ma.array([1.0, 2.0], mask=[0, 1], fill_value=7, hard_mask=True), np.ma.array([1, 2])]
    values += [np.ma.array(3, mask=True), np.ma.masked, np.eye(2).view(np.matrix), np.datetime64("NaT", "s")]
    values += [-(10**5000), "\ud83d\ude00", {"\ud83d\ude00": 1, "\U0001f600": 2}, np.ndarray(2, "S0")]
    values += [waves.imag, waves.conj().imag, waves.conj(), torch.eye(2).to_sparse()]
    values += [nn.Parameter(torch.ones(2)), nn.Parameter(waves, False), torch.ones(1, requires_grad=True)]
    ss.Checkpoints(tmp_path, Box(values)).close()
    ss.Checkpoints(tmp_path, box := Box()).close()
    assert all_of(box.state) == all_of(values)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_what_would_come_back_as_something_else_is_refused():
    def subclass(kind):
        return type("Special", (kind,), {})

    for value in (
        np.ones(2).view(subclass(np.ndarray)),
        np.ma.array([1]).view(subclass(np.ma.MaskedArray)),
        np.ma.array(np.ones(2).view(subclass(np.ndarray))),
        subclass(np.float64)(1),
        np.zeros(1, [("a", int)]),
        subclass(type(Path()))("a"),
        torch.ones(1).as_subclass(subclass(torch.Tensor)),
        torch.eye(2, dtype=torch.complex64).to_sparse_csr(),
        torch.empty(1, dtype=torch.bits8),
    ):
        with pytest.raises(CheckpointError, match="Cannot save Box/odd"):
            Encoder().encode({"odd": value}, "Box")


SHAPES = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
NUMPY_TYPES = arrays.scalar_dtypes() | arrays.byte_string_dtypes() | arrays.unicode_string_dtypes()
ARRAYS = arrays.arrays(NUMPY_TYPES, SHAPES)
TEXT = st.text(st.sampled_from("a$/\0é\ud83d\ude00"), max_size=3)


@st.composite
def tensors(draw):
    dtype, shape = draw(st.sampled_from([*DTYPES])), draw(SHAPES)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    tensor = torch.randint(100, shape, generator=generator)
    tensor = tensor.byte().view(dtype) if dtype == torch.float4_e2m1fn_x2 else tensor.to(dtype)
    return tensor.transpose(0, -1) if draw(st.booleans()) else tensor


@st.composite
def masked_arrays(draw):
    array = draw(ARRAYS)
    return np.ma.array(array, mask=draw(arrays.arrays(bool, array.shape)))


LEAVES = st.one_of(
    *(st.none(), st.integers(), st.floats(), st.complex_numbers(), TEXT, st.binary(), TEXT.map(np.str_)),
    *(ARRAYS, ARRAYS.map(np.transpose), NUMPY_TYPES.flatmap(arrays.from_dtype), masked_arrays(), tensors()),
)


def containers(inner):
    mappings = st.dictionaries(TEXT | st.integers(), inner)
    return (
        st.lists(inner) | st.tuples(inner) | st.lists(inner).map(deque) | mappings | mappings.map(OrderedDict)
    )


@settings(max_examples=150)
@given(st.recursive(LEAVES, containers, max_leaves=8))
def test_whatever_is_encoded_decodes_to_itself(value):
    encoder = Encoder()
    text = json.dumps(encoder.encode(value, "value"), allow_nan=False)
    stored = {name: tensor.clone() for name, tensor in encoder.tensors.items()}
    assert all_of(decode(json.loads(text), stored.__getitem__, "cpu")) == all_of(value)


def test_every_flipped_bit_of_a_manifest_is_damage_or_harmless(tmp_path, run, monkeypatch):
    ss.Checkpoints(tmp_path, Box({"é": 0.1})).close()
    whole, folder = (tmp_path / "step-000000000/manifest.json").read_bytes(), Folder(tmp_path)
    expected = read_manifest(folder, Slot(0))
    # The generators' states make most of the file, and are all alike.
    first, last = whole.index(b'"random"') + 100, whole.rindex(b'"files"') - 100
    for at in (*range(first), *range(max(first, last), len(whole))):
        for bit in range(8):
            flipped = whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :]
            monkeypatch.setattr(folder, "read", lambda _, flipped=flipped: flipped)
            try:
                found = read_manifest(folder, Slot(0))
            except Damaged:
                continue
            assert found == expected


def test_a_flipped_version_falls_back(tmp_path, run):
    with ss.Checkpoints(tmp_path, box := Box(1), every=1) as checkpoints:
        checkpoints.maybe_save()
        box.state = 2
        checkpoints.maybe_save()
    for path in tmp_path.glob("step-000000002*/manifest.json"):
        path.write_bytes(path.read_bytes().replace(b'"version":1', b'"version":3'))
    with pytest.warns(UserWarning, match="does not match its checksum"):
        assert ss.Checkpoints(tmp_path, box).resumed_from == box.state == 1
