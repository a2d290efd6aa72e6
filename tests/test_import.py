import pytest
from support import library, run_python, run_script

MISMATCH = """
import pytest, torch
torch.__version__ = "1.0.0"
with pytest.raises(ImportError, match="torch 1.0.0 is installed. Rebuild it: pip install"):
    import mtc_loader
print("refused")
"""


def test_a_torch_that_was_upgraded_since_the_build_is_named_with_the_cure():
    assert "refused" in run_python("-c", MISMATCH).stdout


@pytest.mark.parametrize("imports", ["mtc_loader, numba", "numba, mtc_loader"])
def test_numba_keeps_the_threading_layer_that_it_has_without_us(imports, monkeypatch):
    library("numba")
    monkeypatch.delenv("NUMBA_THREADING_LAYER_PRIORITY", raising=False)
    program = "import {}; numba.get_num_threads(); print(numba.threading_layer())"
    alone = run_python("-c", program.format("torch, numba")).stdout
    assert run_python("-c", program.format(imports)).stdout == alone


def test_numba_on_onetbb_still_works_in_a_worker_beside_our_threads():
    library("numba")
    script = """
        import numba, numpy as np

        @numba.njit(parallel=True)
        def total(values):
            return values.sum()

        class Sums:
            def __len__(self):
                return 2

            def __getitem__(self, index):
                return total(np.ones(100_000))

        assert total(np.ones(9)) == 9 and numba.threading_layer() == "tbb"
        start_copy(np.ones(4 * MIB), "cpu").get()
        assert "mtc_engine" in native_thread_names()
        assert list(worker_loader(Sums(), timeout=30)) == [100_000] * 2
    """
    assert "Unable to join" not in run_script(script, NUMBA_THREADING_LAYER="forksafe").stderr
