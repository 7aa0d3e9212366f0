"""Runs the file of `file.py:function`, and finds out which files that would run.

A run records a hash of each, so that it can tell that one has changed before it runs any. These are
the file itself and the modules that it imports from its own folder. Installed libraries are not.
"""

from __future__ import annotations

import ast
import hashlib
import importlib
import runpy
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_PACKAGES = ("opgraph", "passes", "runtime", "shardtune", "strategy")
"""Our own, which lie beside a model in a checkout or in a Ray job."""

_imported: dict[Path, set[Path]] = {}
"""For each file that this process has run, the files beside it that it imported then."""
_our_modules: set[str] = set()
"""The names of the modules that were imported for the last such file."""


@contextmanager
def running(path: Path) -> Iterator[dict[str, Any]]:
    """The file's globals. Within the block, imports find the modules beside it, as for a script.

    Those modules are read anew each time, since they may have been edited. No bytecode is written
    for them, since Python takes it for current after an edit within the same second.
    """
    folder = path.resolve().parent
    while _our_modules:
        sys.modules.pop(_our_modules.pop(), None)
    importlib.invalidate_caches()
    before, wrote_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    try:
        yield runpy.run_path(str(path))
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        sys.path.remove(str(folder))
        new = {name: _files_of(name, folder) for name in sys.modules.keys() - before}
        own = {name for name in new if name.partition(".")[0] not in _PACKAGES}
        _imported[path.resolve()] = {file for name in own for file in new[name]}
        _our_modules.update(name for name in own if new[name])


def code_file(reference: str | None) -> Path | None:
    """The file of a model that a run refers to as `file.py:function`. None for another kind."""
    file = (reference or "").rpartition(":")[0]
    return Path(file) if file.endswith(".py") else None


def hashes_of(path: Path, others: Iterable[str] = ()) -> dict[str, str]:
    """A hash of each file that running `path` may run, by its place in the folder. Nothing is run.

    `others` are further files to hash, of which those that are missing are left out.
    """
    path = path.resolve()
    folder, found = path.parent, {}
    waiting = [path, *_imported.get(path, ()), *(folder / name for name in others)]
    while waiting:
        file = waiting.pop()
        name = file.relative_to(folder).as_posix()
        if name not in found and file.is_file():
            source = file.read_bytes()
            found[name] = hashlib.sha256(source).hexdigest()
            for module in _imports(source, package=name.split("/")[:-1]):
                if module.partition(".")[0] not in _PACKAGES:
                    waiting += _files_of(module, folder)
    return dict(sorted(found.items()))


def _files_of(module: str, folder: Path) -> list[Path]:
    """The files in `folder` that importing a module runs, those of its packages included."""
    files = []
    for part in module.split("."):
        folder = folder / part
        files += [folder / "__init__.py", folder.with_name(f"{part}.py")]
    return [file for file in files if file.is_file()]


def _imports(source: bytes, package: list[str]) -> Iterator[str]:
    """What the code's import statements may import, wherever they stand."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # Running the file reports this, if it is ever imported.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = package[: len(package) + 1 - node.level] if node.level else []
            module = [*parent, node.module] if node.module else parent
            yield from (".".join([*module, alias.name]) for alias in node.names)
