"""Config files: as people write them, and as nobody should."""

import pytest

import samestep as ss
from samestep.configs import parse_toml, parse_yaml
from support.limits import output_under_caps

DEEPSPEED = """{
  // As in the tutorial.
  "train_batch_size": 512,  # Not ours.
  "curriculum_learning": {
    "enabled": true, /* For now. */
    "curriculum_type": "seqlen",
    "min_difficulty": 8,
    "max_difficulty": 64,
    "schedule_type": "fixed_discrete",
    "schedule_config": {"difficulty": [8, 64,], "max_step": [1e1,],},
  },
}"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_deepspeed_config_may_have_comments_and_trailing_commas(tmp_path, encoding):
    (path := tmp_path / "ds.json").write_text(DEEPSPEED, encoding, newline="\r\n")
    curriculum = ss.Curriculum.from_config(path)
    assert [list(curriculum.difficulties(step).values()) for step in (10, 11)] == [[8], [64]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DEEPSPEED[:-1], "is not valid JSON"),
        (DEEPSPEED[: DEEPSPEED.index("now")], "ends inside a comment"),
        (DEEPSPEED.replace("min_diff", "max_diff"), "'max_difficulty' appears twice"),
    ],
    ids=["cut", "cut in a comment", "repeated key"],
)
def test_a_broken_deepspeed_config_is_explained(tmp_path, text, message):
    (path := tmp_path / "ds.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        ss.Curriculum.from_config(path)


def test_a_deepspeed_config_in_utf_16_is_refused_as_deepspeed_does(tmp_path):
    (path := tmp_path / "ds.json").write_text(DEEPSPEED, "utf-16")
    with pytest.raises(ValueError, match="'utf-8' codec"):
        ss.Curriculum.from_config(path)


def test_the_limits_leave_ordinary_merges_and_dots_alone():
    assert parse_yaml(b"a: &a {x: 1}\nb: {<<: *a, y: 2}")["b"] == {"x": 1, "y": 2}
    dots = "a." * 99
    text = f"# {dots}\na.'{dots}' = \"\"\"\n{dots}\"\"\"\nb = [{'1.5, ' * 99}]\nc = '''\n{dots}'''"
    assert parse_toml(text.encode()) == {"a": {dots: dots}, "b": [1.5] * 99, "c": dots}


def chain(first, link):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n}: &a{n} {link.replace('*', f'*a{n - 1}')}\n" for n in range(1, 35)
    )


HOSTILE = {
    "merges.yaml": (chain("{x: 1}", "{<<: [*, *]}"), "more than 100,000 values"),
    "keys.yaml": (chain("[x]", "[{? * : 1}, *]"), "more than 100,000 values"),
    "text.yaml": (chain(f"'{'x' * 10**5}'", "[*, *]"), "aliases written out"),
    "itself.yaml": ("&a {<<: *a}", "nested more than 64"),
    "deep.yaml": ("[" * 10**6, "nested more than 64"),
    "base60.yaml": ("%YAML 1.1\n---\n" + "1:" * 400_000 + "1", "Quote it"),
    "key.toml": ("a." * 40_000 + "a = 1", "nested more than 64"),
    "table.toml": ("[" + "'.' . " * 40_000 + "a]", "nested more than 64"),
    "inline.toml": ('s = """\'"""\nt = {' + '"a".' * 40_000 + "a = 1}", "nested more than 64"),
    "keys.toml": ("".join(f"a{n}{'.a' * 500} = 1\n" for n in range(1000)), "nested more than 64"),
    "short.toml": ("a." * 70 + "a = 1", "nested more than 64"),
    "quotes.toml": ('a = "' + '\\"' * 400_000, "Unterminated string"),
    "deep.json": ("[" * 10**6, "recursion"),
    "line.hjson": ("{a: n" + "," * 200_000, "lines are too long"),
    "strings.hjson": ("\n[" + "'''a'''," * 30_000, "lines are too long"),
}
READ_EACH = """
import sys
from samestep import configs
for path in sys.argv[1:]:
    try:
        configs.read_file(path, getattr(configs, "parse_" + path.rpartition(".")[2]), 1, "Cannot read")
    except ValueError as error:
        print(repr(error)[:300])
"""


def test_limits_come_before_the_work(tmp_path):
    for name, (text, _) in HOSTILE.items():
        (tmp_path / name).write_text(text)
    errors = output_under_caps(READ_EACH, *(tmp_path / name for name in HOSTILE))
    for (_, expected), error in zip(HOSTILE.values(), errors, strict=True):
        assert expected in error
