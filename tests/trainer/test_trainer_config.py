"""Hooks from entries, files and other packages."""

import json

import pytest

import samestep as ss
from samestep import hooks
from samestep.trainer import registry
from samestep.trainer.registry import build_hooks
from support.trainers import make_trainer

ENTRIES = [
    {"type": "EarlyStopHook", "metric_key": "précis_acc", "min_delta": 1e-3, "priority": "high"},
    {"type": "EvaluationHook", "interval": 5, "by_epoch": False},
]
FILES = {
    "a.json": json.dumps({"task": "x", "train": {"hooks": ENTRIES}}, ensure_ascii=False, indent=1),
    "b.JSON": json.dumps(ENTRIES),
    "c.yml": """# Hooks
hooks:
  - {type: EarlyStopHook, metric_key: précis_acc, min_delta: 1e-3, priority: high}
  - type: EvaluationHook
    interval: 5e0
    by_epoch: false
""",
    "d.toml": """[[hooks]]
type = "EarlyStopHook"
metric_key = "précis_acc"
min_delta = 1e-3
priority = "high"

[[hooks]]
type = "EvaluationHook"
interval = 5
by_epoch = false
""",
}


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_hooks(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
    stopper = hooks.EarlyStopHook("précis_acc", min_delta=0.001)
    stopper.priority = "high"
    expected = [vars(stopper), vars(hooks.EvaluationHook(5, by_epoch=False))]
    assert list(map(vars, build_hooks(tmp_path / name))) == list(map(vars, build_hooks(ENTRIES))) == expected


def test_a_trainer_reads_a_file(run, tmp_path):
    (path := tmp_path / "hooks.yaml").write_text("- {type: EarlyStopHook, patience: 1, min_delta: 9}")
    trainer = make_trainer(hooks=str(path))
    trainer.fit(epochs=5)
    assert trainer.epoch == 2 and ss.hooks is hooks


def test_registering():
    assert registry._registered == {name: getattr(hooks, name) for name in hooks.__all__}

    @ss.register_hook
    class Mine(ss.Hook):
        def __init__(self, size=0):
            self.size = size

    @ss.register_hook("other")
    class Yours(Mine):
        pass

    built = build_hooks([{"type": "Mine", "size": 1}, {"type": "other"}, {"type": Yours, "size": 2}, Mine(3)])
    assert [(type(hook), hook.size) for hook in built] == [(Mine, 1), (Yours, 0), (Yours, 2), (Mine, 3)]
    with pytest.raises(ValueError, match="'Mine' is already registered"):
        ss.register_hook("Mine")(Yours)
    ss.register_hook(name="Mine", force=True)(Yours)
    assert type(build_hooks({"type": "Mine"})[0]) is Yours
    with pytest.raises(TypeError, match="must be a subclass"):
        ss.register_hook(dict)


def test_another_package_adds_a_hook_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "chat_hooks.py").write_text("import samestep\nclass Notify(samestep.Hook): pass\n")
    (info := tmp_path / "chat_hooks-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: chat-hooks\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[samestep.hooks]\nNotifyHook = chat_hooks:Notify\nBroken = absent:X\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert type(build_hooks([{"type": "NotifyHook"}])[0]).__module__ == "chat_hooks"
    with pytest.raises(ValueError, match="Did you mean 'NotifyHook'"):
        build_hooks([{"type": "NotifHook"}])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([{"type": "EMAHook"}, {"type": "EarlyStop"}], r"(?s)Did you mean 'EarlyStopHook'.*hooks\[1\]"),
        ({"type": "EarlyStopHook", "patiance": 1}, "no argument 'patiance'. Did you mean 'patience'"),
        ({"type": "EarlyStopHook", "rule": "maximum"}, "Unknown rule 'maximum'"),
        ({"type": "EarlyStopHook", "min_delta": "0.1"}, "min_delta must be a number"),
        ({"type": "EvaluationHook", "by_epoch": "no"}, "by_epoch must be true or false"),
        ({"type": "EMAHook", "decay": 1}, "decay must be at least 0 and below 1"),
        ({"type": "CheckpointHook"}, "missing 1 required positional argument: 'save_dir'"),
        ({"type": "CheckpointHook", "save_dir": None}, "save_dir must be a path"),
        ({"type": "BestCkptSaverHook"}, "needs a save_dir"),
        ([{"type": "BestCkptSaverHook", "save_dir": "x"}] * 2, "Give each its own save_dir"),
        ({"type": "JsonLinesHook", "path": "memory://log"}, "is a URL"),
        ({"type": "DDPHook", "launcher": "slrum"}, "Did you mean 'slurm'"),
        ({"type": "DDPHook", "find_unused": True}, "Did you mean 'find_unused_parameters'"),
        ({"type": "OptimizerHook"}, "needs no OptimizerHook: Step runs"),
        ({"type": "os.system"}, "Unknown hook 'os.system'"),
        ({"type": None}, "must be a subclass"),
        ([{"typ": "EMAHook"}], "must be an instance of samestep.Hook or a"),
        ({"hook": []}, r"neither hooks nor train.hooks. Its keys are \['hook'\]"),
        ({"hooks": [], "train": {"hooks": []}}, "has both"),
        ({"hooks": None}, "must be a list"),
        ("EMAHook", "must end in .json"),
    ],
)
def test_bad_entries(run, config, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_trainer(hooks=config)


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("h.json", '{"hooks": [,]}', "line 1 column 12"),
        ("h.json", '{"hooks": [], "hooks": []}', "appears twice"),
        ("h.json", "[" * 100_000, "recursion|Expecting value"),
        ("h.json", " " * 2**21, "larger than 1 MiB"),
        ("h.yaml", "hooks: []\nhooks: []", "duplicate key"),
        ("h.yaml", "hooks: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("h.yaml", LAUGHS, "more than 100,000 values"),
        ("h.yaml", "&a [*a]", "nested more than 64 deep"),
        ("h.yaml", "", "must be a list"),
        ("h.toml", "[[hooks]\n", "line 1"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_are_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        build_hooks(tmp_path / name)
    assert name in str(caught.value)
