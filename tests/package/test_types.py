"""A type checker knows the type of a batch."""

import pytest
from support import ROOT, run_python

from mtc_loader import AsyncCopyHandle, Prefetcher

PROGRAM = """
from dataclasses import dataclass
from typing import Any
from typing_extensions import assert_type
from mtc_loader import AsyncCopyHandle, Pad, Prefetcher, start_copy

@dataclass
class Batch:
    size: int

def size_of(batch: Batch) -> int:
    return batch.size

def use(batches: list[Batch], pad: Pad) -> None:
    with Prefetcher(batches, "cpu", depth=3) as prefetcher:
        for batch in prefetcher:
            assert_type(batch, Batch)
    assert_type(Prefetcher(batches, transform=size_of), Prefetcher[int])
    assert_type(Prefetcher([pad]), Prefetcher[Any])
    assert_type(start_copy(batches[0], dtype=None), AsyncCopyHandle[Batch])
    assert_type(start_copy(batches).get(), list[Batch])
    assert_type(start_copy(pad).get(), Any)
    Prefetcher(batches, dept=3)  # type: ignore[call-overload]
"""
# Reading torch would take a minute.
SETTINGS = """
[mypy]
follow_imports = silent
warn_unused_ignores = True
[mypy-torch.*]
follow_imports = skip
follow_imports_for_stubs = True
"""


def test_mypy_knows_the_batch(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(SETTINGS)
    options = ["--config-file", tmp_path / "mypy.ini", "--cache-dir", tmp_path]
    done = run_python("-m", "mypy", *options, tmp_path / "program.py", MYPYPATH=str(ROOT))
    assert "no issues" in done.stdout


def test_the_types_take_a_parameter_at_run_time_and_the_source_stays_as_it_is():
    class Source(list):
        pass

    source = Source([1])
    assert (list(Prefetcher[int](source, "cpu")), vars(source)) == ([1], {})
    assert AsyncCopyHandle[int].__origin__ is AsyncCopyHandle
