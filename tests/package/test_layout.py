"""The rules of the package: imports run one way, and private names of others stay in _compat."""

import ast
import graphlib
import re
from pathlib import Path

import pytest
from support import ROOT

import mtc_loader

PACKAGE = Path(mtc_loader.__file__).parent
FILES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
# A part may import those before it.
ORDER = [
    "_C",
    "_tbb",
    "_extension",
    "_compat",
    "_signatures",
    "_ranks",
    "_paths",
    "_devices",
    "_options",
    "_padding",
    "_overlap",
    "_images",
    "_containers",
    "_hooks",
    "_copy",
    "_workers",
    "_prefetch",
    "_checkpoint",
    "_contiguity",
    "_integrations",
    "_old_pickles",
    "__init__",
    "lightning",
    "torchdata",
    "transformers",
    "_cli",
    "bench",
    "__main__",
]
SOURCES = ROOT / "src"
# A C++ file may include its own folder and those before it.
FOLDERS = [
    *("plan/", "images/", "device/", "sources/", "engine/"),
    *(f"python/{name}/" for name in ("base", "walk", "transfer", "slot", "queue", "images")),
    "python/module.cpp",
]
needs_sources = pytest.mark.skipif(not SOURCES.is_dir(), reason="needs the C++ sources")
NAMED_TUPLE_API = {"_asdict", "_fields", "_make", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in NAMED_TUPLE_API


def nodes_of(kind):
    for path, tree in FILES.items():
        yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kind))


def test_imports_run_one_way():
    for path, node in nodes_of(ast.ImportFrom):
        if node.level == len(path.parts):
            names = [node.module.partition(".")[0]] if node.module else [x.name for x in node.names]
            own = ORDER.index(Path(path.parts[0]).stem)
            for name in names:
                assert ORDER.index(name if name in ORDER else "__init__") < own, (path, name)


def test_no_modules_import_each_other_in_a_cycle():
    """An import that only a type checker sees does not count."""
    imports = {}
    for path, tree in FILES.items():
        imports[module_of(path)] = {
            imported
            for node in tree.body
            if isinstance(node, ast.ImportFrom) and node.level
            for imported in modules_imported_by(node, path)
        }
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) >= len(FILES)


def module_of(path):
    return path.parent.parts if path.stem == "__init__" else (*path.parent.parts, path.stem)


def modules_imported_by(node, path):
    package = path.parts[: -node.level]
    if node.module:
        return [(*package, *node.module.split("."))]
    return [(*package, each.name) for each in node.names]


@needs_sources
def test_includes_run_one_way():
    for path in SOURCES.rglob("*.*"):
        own = folder_index(str(path.relative_to(SOURCES)))
        for included in re.findall(r'#include "(.*)"', path.read_text()):
            assert folder_index(included) <= own, (path, included)


def folder_index(path):
    return next(index for index, folder in enumerate(FOLDERS) if path.startswith(folder))


@needs_sources
def test_threads_and_locks_stay_where_the_sanitizers_reach_them():
    """The sanitizer suite has no Python, so the GIL alone may guard what is in src/python."""
    primitives = re.compile(r"std::(j?thread|async|\w*mutex|atomic|condition_variable)|\bsem_")
    assert not [x for x in (SOURCES / "python").rglob("*.*") if primitives.search(x.read_text())]


def test_only_compat_uses_private_names_of_others():
    found = set()
    for path, node in nodes_of(ast.Attribute):
        if is_private(node.attr) and ast.unparse(node.value) != "self":
            found.add((str(path), node.attr))
    for path, node in nodes_of((ast.Import, ast.ImportFrom)):
        if not getattr(node, "level", 0):
            dotted = ".".join([getattr(node, "module", ""), *(x.name for x in node.names)])
            found |= {(str(path), name) for name in dotted.split(".") if is_private(name)}
    for path, node in nodes_of(ast.Call):
        if ast.unparse(node.func) in ("getattr", "hasattr", "setattr", "loaded", "_compat.loaded"):
            names = [x.value for x in node.args[:2] if isinstance(x, ast.Constant)]
            found |= {(str(path), x) for name in names for x in name.split(".") if is_private(x)}
    assert {Path(path).parts[0] for path, _ in found} == {"_compat"}, found


def test_one_module_looks_at_frames_and_none_at_bytecode():
    words = re.compile(r"_getframe|currentframe|f_back|walk_stack|co_code|import dis\n")
    found = {
        (str(path), x) for path, tree in FILES.items() for x in words.findall(ast.unparse(tree))
    }
    assert found == {("_compat/callers.py", "walk_stack")}


def test_the_prefetch_package_names_no_framework():
    text = " ".join(path.read_text() for path in (PACKAGE / "_prefetch").rglob("*.py")).lower()
    assert not [name for name in ("lightning", "accelerate", "fabric", "monai") if name in text]
