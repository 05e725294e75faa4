"""What import-linter cannot see."""

import ast

import samestep
from support.processes import ROOT


def test_no_part_goes_round_the_layers_through_the_public_names():
    found = [
        f"{path}:{node.lineno}"
        for path in (ROOT / "src").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if (
            isinstance(node, ast.ImportFrom)
            and node.module == "samestep"
            and any(alias.name in samestep.__all__ for alias in node.names)
        )
        or (
            isinstance(node, ast.Attribute)
            and getattr(node.value, "id", None) == "samestep"
            and node.attr in samestep.__all__
        )
    ]
    assert found == []
