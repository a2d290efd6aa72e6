"""A write to a tensor that `start_copy` is still reading gives an error, and never a mix."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import MIB, eventually, stall

from mtc_loader import start_copy

# A cast makes the CPU a real target too.
CAST = {"dtype": torch.float16}


def test_a_write_right_after_the_call_gives_the_old_values_or_an_error(device):
    outcomes = set()
    for _ in range(5):
        source = torch.zeros(32 * MIB)
        handle = start_copy({"small": torch.ones(2), "images": source}, device, **CAST)
        source[-MIB:] = 1
        try:
            outcomes.add(handle.get()["images"].any().item())
        except RuntimeError as error:
            outcomes.add(str(error).partition(" while")[0])
    assert outcomes - {False} == {'batch["images"]: this tensor was written'}


@pytest.mark.parametrize("size", [10, 8 * MIB])
@pytest.mark.parametrize("end", ["ready", "get", "no thread"])
def test_a_write_after_the_reading_has_ended_is_no_error(device, size, end):
    source = torch.zeros(size)
    handle = start_copy(source, device, use_background_thread=end != "no thread", **CAST)
    {"ready": lambda: eventually(handle.ready), "get": handle.get, "no thread": int}[end]()
    source += 1
    assert handle.ready() in (True, False)
    assert not handle.get().any()


def test_a_write_to_other_rows_of_the_storage_is_no_error(device):
    rows = torch.zeros(2, 16 * MIB)
    handle = start_copy(rows[0], device, **CAST)
    rows[1, :1] = 1
    assert not handle.get().any()


def test_an_inference_tensor_is_copied_without_the_check(device):
    with torch.inference_mode():
        source = torch.ones(8 * MIB)
    assert start_copy(source, device, **CAST).get().all()


@pytest.mark.gpu
def test_a_write_to_pinned_memory_that_the_gpu_has_yet_to_read_is_an_error():
    source = torch.zeros(MIB).pin_memory()
    stall(milliseconds=1000)
    handle = start_copy([source], "cuda")
    source += 1
    for ask in (handle.get, handle.get):
        with pytest.raises(RuntimeError, match="written while start_copy was reading"):
            ask()


@pytest.mark.gpu
def test_a_write_to_pinned_memory_after_a_synchronisation_is_no_error():
    source = torch.zeros(MIB).pin_memory()
    handle = start_copy([source, torch.ones(2)], "cuda")
    torch.cuda.synchronize()
    source += 1
    assert not handle.get()[0].any()


def test_a_long_write_on_another_thread_gives_an_error_while_the_main_thread_runs(device):
    def copy_and_write():
        source = torch.zeros(16 * MIB)
        handle = start_copy([source], device, **CAST)
        source.uniform_(1, 2)
        return handle.get()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(copy_and_write)
        eventually(future.done)
    with pytest.raises(RuntimeError, match=r"batch\[0\]: this tensor was written"):
        future.result()
