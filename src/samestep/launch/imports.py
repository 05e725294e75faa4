"""The installed packages that a script imports at its top, which can be imported before it runs."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# After such a line, an import may find something else, or behave in another way.
_CHANGES_IMPORTS = re.compile(
    r"\benviron(\[.*\] \S?= |\.(setdefault|update|pop)\b| \S?= )|\bdel \S*environ\b"
    r"|\b(putenv|load_dotenv|sys\.(path|modules|meta_path)|addsitedir)\b"
)


# From a function or the main block that has such a line, and from a call, which may lead there.
_STOP, _MAY_CHANGE, _CALL = "stop", "may change", "call"


def leading_imports(script: Path) -> tuple[list[str], bool]:
    """As statements, in order, with those of the modules beside it. Also whether any later ones are safe."""
    found, may_change = dict[str, None](), False
    for each in _statements(script, script.resolve().parent, set()):
        if each == _STOP or (each == _CALL and may_change):
            return list(found), False
        may_change |= each == _MAY_CHANGE
        found |= {} if each in (_MAY_CHANGE, _CALL) else {each: None}
    return list(found), not may_change


def _statements(path: Path, root: Path, seen: set[Path]) -> Iterator[str]:
    if path in seen:
        return
    seen.add(path)
    with suppress(OSError, SyntaxError, ValueError):  # Running it will say so.
        for node in ast.parse(path.read_bytes()).body:
            changes = _CHANGES_IMPORTS.search(ast.unparse(node))
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from _imported(node, path, root, seen)
            elif isinstance(node, ast.ClassDef | ast.FunctionDef) or _is_main_block(node):
                yield from [_MAY_CHANGE] * bool(changes)
            elif changes or _is_call_of_own(node):
                yield _STOP
            elif any(isinstance(each, ast.Call) for each in ast.walk(node)):
                yield _CALL


def _imported(node: ast.Import | ast.ImportFrom, path: Path, root: Path, seen: set[Path]) -> Iterator[str]:
    for alias in node.names:
        base, module, statement = root, alias.name, f"import {alias.name}"
        if isinstance(node, ast.ImportFrom):
            base = path.parents[node.level - 1] if node.level else root
            module = f"{node.module or ''}.{alias.name}".lstrip(".")
            statement = f"from {node.module} import {alias.name}"
        parts = module.split(".")
        if (isinstance(node, ast.ImportFrom) and node.level) or _is_beside(root, parts[0]):
            for depth in range(1, len(parts) + 1):
                place = base.joinpath(*parts[:depth])
                for file in filter(Path.is_file, (place / "__init__.py", place.with_suffix(".py"))):
                    yield from _statements(file, root, seen)
        elif parts[0] != "__future__":
            yield statement


def _is_beside(root: Path, name: str) -> bool:
    return (root / f"{name}.py").is_file() or any((root / name).glob("*.py"))


def _is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)


def _is_call_of_own(node: ast.stmt) -> bool:
    """As `setup()` is, which may set variables."""
    return (
        isinstance(node, ast.Expr)
        and isinstance(node.value, ast.Call)
        and isinstance(node.value.func, ast.Name)
    )
