"""The rules of the package: imports run one way, and private names of others stay in one file."""

import ast
import re
from pathlib import Path

import pytest

import mtc_loader

PACKAGE = Path(mtc_loader.__file__).parent
FILES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
# A part may import those before it.
ORDER = [
    "_C",
    "_tbb",
    "_extension",
    "_compat",
    "_paths",
    "_devices",
    "_options",
    "_padding",
    "_overlap",
    "_containers",
    "_hooks",
    "_copy",
    "_workers",
    "_prefetch",
    "_checkpoint",
    "_contiguity",
    "_integrations",
    "_legacy",
    "__init__",
    "lightning",
    "torchdata",
    "transformers",
    "_cli",
    "bench",
    "__main__",
]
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


def test_includes_run_one_way():
    folders = ["plan", "device", "sources", "engine", "python"]
    source = Path(__file__).parents[1] / "src"
    if not source.is_dir():
        pytest.skip("needs the C++ sources")
    for index, folder in enumerate(folders):
        for path in (source / folder).rglob("*.*"):
            included = set(re.findall(r'#include "(\w+)/', path.read_text()))
            assert included <= set(folders[: index + 1]), path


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
    assert {path for path, _ in found} == {"_compat.py"}, found


@pytest.mark.parametrize("word", ["_getframe", "currentframe", "f_back", "co_code", "import dis\n"])
def test_nothing_looks_at_frames_or_bytecode(word):
    assert not [path for path, tree in FILES.items() if word in ast.unparse(tree)]


def test_the_prefetch_package_names_no_framework():
    text = " ".join(path.read_text() for path in (PACKAGE / "_prefetch").rglob("*.py")).lower()
    assert not [name for name in ("lightning", "accelerate", "fabric", "monai") if name in text]
