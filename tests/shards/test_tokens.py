import pickle

import numpy as np
import pytest

import samestep as ss
from samestep.shards.dataset import deep_digest


def test_windows_follow_the_stride_and_never_cross_files(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(8, dtype=np.uint16))
    np.save(tmp_path / "b.npy", np.arange(3))
    np.save(tmp_path / "c.npy", np.arange(100, 104, dtype=">i4"))
    windows = ss.TokenWindows(tmp_path / "*.npy", 4, stride=3)
    assert [window.tolist() for window in windows] == [[0, 1, 2, 3], [3, 4, 5, 6], [100, 101, 102, 103]]
    assert windows[-1].dtype == np.int64


def test_a_huge_raw_file_is_mapped_and_not_pickled(tmp_path):
    with (tmp_path / "t.bin").open("wb") as file:
        file.seek(1024 + 2 * (10**10 - 2))
        file.write(np.array([65535, 7], np.uint16).tobytes())
    windows = ss.TokenWindows(tmp_path / "t.bin", 100, dtype="uint16", header=1024)
    assert (len(windows), windows[-1][-3:].tolist()) == (10**8, [0, 65535, 7])
    assert len(pickle.dumps(windows)) < 1000


def test_the_deep_digest_sees_one_token_among_ten_million(tmp_path):
    tokens, marks = np.zeros(10**7, np.uint16), []
    for name, token in ("a", 0), ("moved", 0), ("a", 1):
        tokens[5_000_001] = token
        tokens.tofile(tmp_path / name)
        marks.append(deep_digest(ss.TokenWindows(tmp_path / name, 8, dtype="uint16")))
    assert marks[0] == marks[1] != marks[2]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("absent.bin", {}, "No token file matches"),
        ("odd.bin", {}, "does not state its type"),
        ("odd.bin", {"dtype": "uint16"}, "not a whole number of uint16 tokens"),
        ("odd.bin", {"dtype": "uint8"}, "the longest has 3 tokens"),
        ("floats.npy", {}, "holds float64"),
        ("objects.npy", {}, "no array of numbers"),
        ("square.npy", {}, r"has the shape \(4, 4\)"),
    ],
)
def test_bad_files_are_explained(tmp_path, name, options, message):
    (tmp_path / "odd.bin").write_bytes(b"123")
    for stem, array in {
        "floats": np.zeros(9),
        "objects": np.array([{}]),
        "square": np.eye(4, dtype=int),
    }.items():
        np.save(tmp_path / stem, array)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        ss.TokenWindows(tmp_path / name, 4, **options)
