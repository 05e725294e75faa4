"""What tells a resume on other data of the same size."""

import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import samestep as ss
from samestep.loading.loader import fingerprints_of


def marks(dataset):
    return fingerprints_of(ss.Loader(dataset, batch_size=2, micro_batches=1))


class Files:
    def __init__(self, names):
        self.names, self.cache = names, torch.rand(len(names))

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        raise AssertionError("Marks read no sample.")


class Encoded(Files):
    def __init__(self, values):
        super().__init__([{} for _ in values])
        self.encodings = {"input_ids": [[value] * 5000 for value in values]}
        self.names[0]["self"] = self.names[0]


def table(values):
    import datasets

    return datasets.Dataset.from_dict({"x": values}).with_transform(lambda _: 1 / 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda values: values,
        torch.tensor,
        np.array,
        table,
        lambda values: Files(pytest.importorskip("pandas").DataFrame({"x": values, "name": "a"})),
        lambda values: Encoded(values),
        lambda values: TensorDataset(torch.zeros(9), torch.tensor(values).bfloat16()),
        lambda values: torch.tensor(values).to(torch.uint16)[:, None].expand(9, 10**7),
        lambda values: Subset(range(100), values),
        lambda values: Subset(values, [0, 1]),
        lambda values: ConcatDataset([range(3), values]),
        lambda values: ss.Mixture([range(3), torch.tensor(values)]),
        lambda values: Files([f"/data/{value}.jpg" for value in values]),
    ],
)
def test_one_other_value_changes_them(make):
    values = list(range(9))
    same, other = marks(make(values)), marks(make([*values[:4], 50, *values[5:]]))
    assert marks(make(list(values))) == same != other
    assert same.keys() == other.keys()


@pytest.mark.parametrize("tokens", [1000, 9 * 2**20])
def test_token_files_may_move_but_not_change(tmp_path, tokens):
    for name, start in (("a.bin", 0), ("b.bin", 1)):
        np.arange(start, start + tokens).astype(np.uint16).tofile(tmp_path / name)
    shutil.copy(tmp_path / "a.bin", tmp_path / "moved.bin")
    a, b, moved = (
        marks(ss.TokenWindows(tmp_path / f"{n}.bin", 8, dtype="uint16")) for n in ("a", "b", "moved")
    )
    assert a == moved != b


def test_a_resume_on_other_tokens_is_refused_and_one_on_moved_tokens_is_not(run, tmp_path, recwarn):
    def resume(name, start):
        np.arange(start, start + 64, dtype=np.uint16).tofile(tmp_path / name)
        loader = ss.Loader(ss.TokenWindows(tmp_path / name, 8, dtype="uint16"), batch_size=2, micro_batches=1)
        with ss.Checkpoints(tmp_path / "run", loader):
            next(iter(loader))
        return [warning.category for warning in recwarn]

    assert resume("first.bin", 0) == resume("moved.bin", 0) == []
    with pytest.raises(ss.PromiseError, match="data differs"):
        resume("other.bin", 1)


class Named:
    def __init__(self, words, names, scratch=0):
        self.words, self.names, self.scratch = list(words), list(names), np.full(3, scratch)

    def __len__(self):
        return len(self.words)

    def __getitem__(self, index):
        self.scratch[:] = -ord(self.words[index])
        return self.scratch.copy()


def test_an_attribute_that_the_samples_show_to_be_no_data_may_change(run, tmp_path):
    def resume(*arguments):
        loader = ss.Loader(Named(*arguments), batch_size=2, micro_batches=1)
        with ss.Checkpoints(tmp_path, loader):
            return next(iter(loader)).step

    words = [chr(65 + number) for number in range(64)]
    assert [resume(words, words), resume(words, words[::-1]), resume(words, words, 7)] == [0, 1, 2]
    for other in (words[::-1], [words[0], "?", *words[2:]]):
        with pytest.raises(ss.PromiseError, match=r"changed-data.*'words'"):
            resume(other, words)


def test_a_dataset_that_has_filled_its_lists_resumes_as_in_a_notebook(run, tmp_path):
    class Lazy:
        def __init__(self):
            self.read, self.counts = [None] * 8, np.zeros(8)

        def __len__(self):
            return 8

        def __getitem__(self, index):
            self.read[index] = self.read[index] or index + 1
            self.counts[index] += 1
            return self.read[index]

    dataset, steps = Lazy(), []
    for last in (1, 6, 7):
        loader = ss.Loader(dataset, batch_size=2, micro_batches=1)
        with ss.Checkpoints(tmp_path, loader):
            steps += (batch.step for batch in loader.repeat(steps=last))
    assert steps == list(range(7))


def test_listed_files_may_move():
    assert marks(Files(["/old disk/a.jpg", "data/b.jpg"])) == marks(Files(["s3://new/a.jpg", "/data/b.jpg"]))


class Stream:
    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return iter(range(self.start, self.start + 9))


def test_a_stream_is_compared_as_it_is_read_again():
    loader = ss.Loader(Stream(0), batch_size=2, micro_batches=1)
    list(loader.repeat(steps=2))
    other = ss.Loader(Stream(1), batch_size=2, micro_batches=1)
    other.load_state_dict(loader.state_dict())
    with pytest.raises(ss.PromiseError, match="other samples than it did before the resume at step 2"):
        next(iter(other))
