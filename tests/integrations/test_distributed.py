import pytest
from support import ROOT, torchrun


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        ("cpu", 2),
        pytest.param("cuda", 1, marks=pytest.mark.gpu),
        pytest.param("cuda", 2, marks=pytest.mark.two_gpus),
    ],
)
def test_ddp_fsdp_and_the_trainers_see_what_they_see_without_us(kind, ranks):
    pytest.importorskip("accelerate")
    pytest.importorskip("lightning")
    pytest.importorskip("transformers")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if kind == "cpu" else {}
    done = torchrun(ranks, ROOT / "tests" / "integrations" / "rank.py", kind, **hidden)
    assert done.stdout.count("rank agrees") == ranks
