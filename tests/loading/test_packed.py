import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import samestep as ss
from support.processes import run_on


def documents(lengths):
    """A token names its document and its place."""
    return [[1000 * (number + 1) + at for at in range(length)] for number, length in enumerate(lengths)]


@given(st.lists(st.integers(0, 40), min_size=1, max_size=30).filter(any), st.integers(1, 24))
def test_every_token_is_in_one_row_and_labels_stop_at_each_boundary(lengths, length):
    seen = []
    for row in ss.Packed(documents(lengths), length):
        tokens, positions, labels = (row[name].tolist() for name in ("input_ids", "position_ids", "labels"))
        assert len(tokens) == length and positions[0] == 0
        for at, token in enumerate(tokens):
            assert not token or positions[at] == token % 1000 % length
            assert not (token and positions[at]) or tokens[at - 1] == token - 1
            assert labels[at] == (token if token and positions[at] else -100)
        seen += filter(None, tokens)
    assert sorted(seen) == [token for document in documents(lengths) for token in document]


@pytest.mark.parametrize("length", [128, 512, 2048])
def test_rows_are_full(length):
    lengths = np.random.RandomState(0).lognormal(np.log(150), 0.8, 5000).astype(int)
    packed = ss.Packed(range(5000), length, lengths=lengths)
    assert packed.fill == lengths.sum() / len(packed) / length > 0.99


def test_the_rows_are_the_recorded_ones():
    rows = ss.Packed(documents([3, 9, 1, 2, 0, 2, 5, 1]), 6)
    assert [row["input_ids"].tolist() for row in rows] == [
        [2000, 2001, 2002, 2003, 2004, 2005],
        [7000, 7001, 7002, 7003, 7004, 3000],
        [1000, 1001, 1002, 2006, 2007, 2008],
        [4000, 4001, 6000, 6001, 8000, 0],
    ]


def test_a_table_gives_the_same_rows_and_its_own_labels_are_kept():
    import datasets

    records = [{"input_ids": d, "labels": [-100, -100, *d[2:]]} for d in documents([3, 9, 2, 4])]
    table = datasets.Dataset.from_list(records[::-1]).select([3, 2, 1, 0])
    for dataset in (table, table.with_format("torch"), table.with_transform(dict)):
        torch.testing.assert_close(list(ss.Packed(dataset, 6)), list(ss.Packed(records, 6)))
    assert ss.Packed(records, 6)[0]["labels"].tolist() == [-100, -100, 2002, 2003, 2004, 2005]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_rows_loss_is_that_of_its_documents(kind, attention):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16, "intermediate_size": 16}
    config = AutoConfig.for_model(kind, vocab_size=50, initializer_range=0.5, **sizes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    check_loss(model, [torch.randint(50, (length,)) for length in (5, 9, 2, 7, 4)], 16)


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_rows_loss_is_that_of_its_documents_in_distilgpt2(attention):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation=attention)
    check_loss(model, [torch.arange(length) + 100 * length for length in (5, 19, 2, 27, 14)], 40)


@torch.no_grad()
def check_loss(model, texts, length):
    total = sum(model(text[None], labels=text[None]).loss * (len(text) - 1) for text in texts)
    rows = torch.utils.data.default_collate(list(ss.Packed(texts, length)))
    right = pytest.approx(float(total) / sum(len(text) - 1 for text in texts), rel=1e-5)
    assert len(rows["labels"]) == 2 and float(model(**rows, use_cache=False).loss) == right
    assert float(model(**rows, use_cache=True).loss) != right


class Counted:
    reads = 0

    def __len__(self):
        return 50

    def __getitem__(self, index):
        self.reads += 1
        return [index] * (index % 7)


def plan():
    with ss.init(device="cpu") as run:
        packed = ss.Packed(counted := Counted(), 8)
        reads = counted.reads
        run.barrier()
        return reads, [row["input_ids"].tolist() for row in packed]


def test_each_host_reads_the_documents_once_and_leaves_no_file(tmp_path):
    reads, rows = zip(*run_on(3, plan, hosts="aab", env={"SAMESTEP_CACHE": str(tmp_path)}), strict=True)
    assert (sorted(reads[:2]), reads[2]) == ([0, 50], 50)
    assert rows[0] == rows[1] == rows[2]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("dataset", "lengths", "message"),
    [
        (["some text"], None, "flat sequence of whole numbers"),
        ([{"text": "a"}], None, "has no input_ids"),
        ([{"input_ids": [1, 2], "labels": [1]}], None, "2 tokens and 1 labels"),
        ([{"input_ids": [1, 0], "attention_mask": [1, 0]}], None, "is padded"),
        ([[1, 2]], [3], "was planned for 3"),
        ([[1, 2]], [1.5], "whole numbers"),
        ([[1, 2]], [2, 2], "2 numbers, and the dataset has 1"),
        ([[], []], None, "every document is empty"),
        (iter([[1]]), None, "Pack a stream"),
        (ss.Mixture([[[1]]]), None, "Pack each source"),
    ],
)
def test_bad_documents_are_explained(dataset, lengths, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ss.Packed(dataset, 4, lengths=lengths)[0]
