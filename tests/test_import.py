from support import run_python

MISMATCH = """
import pytest, torch
torch.__version__ = "1.0.0"
with pytest.raises(ImportError, match="torch 1.0.0 is installed. Rebuild it: pip install"):
    import mtc_loader
print("refused")
"""


def test_a_torch_that_was_upgraded_since_the_build_is_named_with_the_cure():
    assert "refused" in run_python("-c", MISMATCH).stdout
