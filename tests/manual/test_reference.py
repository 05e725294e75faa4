"""The reference pages name every command, option, environment variable and cause that the source has."""

import ast
import re
from fnmatch import fnmatchcase

import typer

from samestep.cli.main import app
from samestep.runtime.promise import CAUSES
from support.processes import ROOT

REFERENCE = (ROOT / "docs/commands.md").read_text()
NOT_VARIABLES = {"INVALID_PARAMETER_VALUE", "JOB_", "NODELIST_"}


def commands(group, words):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{words} {name}")
        else:
            yield f"{words} {name}", command


def test_it_has_each_command_with_exactly_its_options():
    rows = {row[1]: row[0] for row in re.finditer(r"^\| `(samestep(?: [a-z]+)+).*", REFERENCE, re.MULTILINE)}
    listed = {name: set(re.findall(r"`(--?[a-z-]+)", row)) for name, row in rows.items()}
    assert listed == {
        name: {flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")}
        for name, command in commands(typer.main.get_command(app), "samestep")
    }


def variables():
    """Every text that is spelt like a variable, in each module that can reach the environment."""
    for path in (ROOT / "src").rglob("*.py"):
        source = path.read_text()
        yield from re.findall(r"\bSAMESTEP_[A-Z_]+", source)
        yield from re.findall(r'(?:environ|getenv|env)(?:\.\w+)?[\[(]"([A-Z]+)"', source)
        if re.search(r"\b(environ|getenv|putenv|Variables)\b", source):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    yield from re.findall(r"\A[A-Z][A-Z0-9]+_\w*\Z", node.value)


def is_covered(name, entry):
    is_prefix = name.endswith("_")  # Of an f-string.
    return fnmatchcase(name, entry) or (is_prefix and entry.startswith(name))


def test_it_has_each_environment_variable():
    listed = re.findall(r"`([A-Z][A-Z0-9]+[\w*]*)", REFERENCE)
    found = set(variables())
    assert {"SAMESTEP_CACHE", "RANK", "SLURM_STEP_ID"} <= found
    missing = {name for name in found if not any(is_covered(name, each) for each in listed)}
    assert missing <= NOT_VARIABLES
    assert {name for name in listed if name.startswith("SAMESTEP_")} <= found


def test_the_promise_lists_each_cause():
    table = (ROOT / "docs/promise.md").read_text().partition("## Causes")[2]
    names = re.findall(r"`([a-z-]+)`", " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)))
    assert sorted(names) == sorted(CAUSES)
