"""Each rank fills its own part of a sharded model from an ordinary checkpoint."""

from pathlib import Path

import pytest
from support import library, torchrun


@pytest.mark.parametrize(
    ("kind", "ranks"), [("cpu", 2), ("cpu", 4), pytest.param("cuda", 1, marks=pytest.mark.gpu)]
)
def test_rows_columns_and_grids(tmp_path, kind, ranks):
    library("peft")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if kind == "cpu" else {}
    done = torchrun(ranks, Path(__file__).with_name("sharded_rank.py"), tmp_path, kind, **hidden)
    assert done.stdout.count("rank agrees") == ranks
