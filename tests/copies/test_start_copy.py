import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import MIB, assert_arrives, assert_same, by_to, eventually, run_script, send

from mtc_loader import Prefetcher, start_copy
from mtc_loader.bench import workloads


@pytest.mark.parametrize("name", [name for name in workloads.BATCHES if name != "images"])
def test_workloads_arrive_as_from_to(name, device, way):
    assert_arrives(workloads.BATCHES[name](0), device, way)


def test_a_tensor_on_the_target_comes_back_as_it_is(device):
    tensor = torch.ones(3, device=device)
    assert start_copy({"a": tensor}, device).get()["a"] is tensor


def test_get_gives_one_result_any_number_of_times(device):
    handle = start_copy([np.arange(5)], device)
    assert handle.get() is handle.get()
    assert handle.ready()


@pytest.mark.parametrize("background", [True, False])
def test_a_copy_finishes_with_nobody_waiting_and_frees_its_inputs_for_reuse(device, background):
    source = np.arange(2 * MIB)
    handle = start_copy(source, device, use_background_thread=background)
    eventually(handle.ready)
    source[:] = -1
    assert_same(handle.get(), torch.arange(2 * MIB, device=device))


def test_without_the_background_thread_the_input_has_been_read_on_return(device):
    source = np.arange(8 * MIB)
    handle = start_copy(source, device, use_background_thread=False)
    source[::-1] = -1
    assert_same(handle.get(), torch.arange(8 * MIB, device=device))


def test_a_handle_keeps_its_inputs_alive_until_it_is_read(device):
    source = np.arange(4 * MIB)
    alive = weakref.ref(source)
    handle = start_copy([source], device)
    del source
    assert alive() is not None
    assert_same(handle.get()[0], torch.arange(4 * MIB, device=device))
    assert alive() is None


def test_dropped_handles_free_everything_and_harm_no_later_copy(device):
    sources = []
    for size in [10, 4 * MIB] * 10:
        source = np.ones(size)
        sources.append(weakref.ref(source))
        start_copy(source, device)
    del source
    gc.collect()
    assert not any(alive() is not None for alive in sources)
    assert_arrives([np.arange(MIB)], device, "start_copy")


def test_many_threads_copy_and_share_handles(device):
    batches = [[np.full(size, seed) for size in (3, 500, MIB // 2)] for seed in range(32)]
    with ThreadPoolExecutor(8) as pool:
        handles = list(pool.map(lambda batch: start_copy(batch, device), batches))
        results = list(pool.map(lambda handle: handle.get(), np.repeat(handles, 3)))
    assert_same(results[::3], by_to(batches, device))


def test_the_default_device_is_the_gpu_if_there_is_one():
    expected = "cuda" if torch.cuda.is_available() else "cpu"
    assert start_copy(torch.ones(1)).get().device.type == expected


def test_a_device_without_a_tuned_path_gets_right_results(way):
    results = send([torch.ones(2, 3), np.ones(4)], "meta", way)
    assert [(t.device.type, t.shape) for t in results] == [("meta", (2, 3)), ("meta", (4,))]


@pytest.mark.parametrize("entry", [start_copy, Prefetcher])
@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"device": "gpu"}, ValueError, "'gpu' is not a device"),
        ({"device": 1.5}, TypeError, "device must be"),
        ({"device": "cuda:99"}, (RuntimeError, ValueError), "cuda:99"),
        ({"device": "mps"}, RuntimeError, "not available"),
        ({"min_packed_alignment_bytes": 0}, ValueError, "min_packed_alignment_bytes"),
        ({"min_packed_alignment_bytes": 16.0}, TypeError, "min_packed_alignment_bytes"),
        ({"max_packed_chunk_bytes": -1}, ValueError, "max_packed_chunk_bytes"),
        ({"exclude": 3}, TypeError, "exclude"),
    ],
)
def test_a_bad_argument_fails_at_the_call(entry, arguments, error, cause):
    with pytest.raises(error, match=cause):
        entry([], **arguments)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_says_so():
    with pytest.raises(RuntimeError, match=r"no GPU|no CUDA support"):
        start_copy([], "cuda")


def test_threads_follow_the_environment_but_not_openmp():
    script = "from mtc_loader import _C; print(_C.threads())"
    usable = int(run_script(script).stdout)
    assert int(run_script(script, OMP_NUM_THREADS="1").stdout) == usable
    assert int(run_script(script, LOCAL_WORLD_SIZE="4096").stdout) == 1
    assert int(run_script(script, MTC_LOADER_THREADS="5").stdout) == 5


def test_a_bad_setting_is_named():
    script = "import pytest\npytest.raises(ValueError, start_copy, []).match('STAGING_MIB')"
    run_script(script, MTC_LOADER_STAGING_MIB="lots")


@pytest.mark.gpu
@pytest.mark.parametrize("cap", [3, 128])
def test_staging_grows_to_its_cap_and_no_further(cap):
    script = f"""
        assert_arrives(torch.rand(40 * MIB), device, "start_copy")
        assert Prefetcher([], device).stats().staging_bytes == {cap} * MIB
    """
    run_script(script, "cuda:0", MTC_LOADER_STAGING_MIB=str(cap))


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cpu", "cuda:0"])
@pytest.mark.parametrize("pinned_staging", [True, False])
def test_mixed_inputs_arrive(target, pinned_staging):
    hosts = [torch.rand(5), torch.rand(MIB), torch.rand(9, 7).t(), torch.rand(MIB, 2)[:, 0]]
    batch = [hosts, [t.pin_memory() for t in hosts], by_to(hosts, "cuda"), np.arange(3)]
    batch.append(torch.rand(50, 50, device="cuda")[::2, 1:].t())
    for way in ("start_copy", "prefetcher"):
        assert_arrives(batch, target, way, use_pinned_staging=pinned_staging)


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [True, False])
def test_downloads_are_pinned_as_asked(pinned):
    batch = [torch.ones(size, device="cuda") for size in (4, MIB)]
    results = start_copy(batch, "cpu", use_pinned_staging=pinned).get()
    assert [result.is_pinned() for result in results] == [pinned, pinned]


@pytest.mark.two_gpus
@pytest.mark.parametrize("target", ["cpu", "cuda:0", "cuda:1"])
def test_tensors_on_two_gpus_arrive(target):
    batch = [torch.rand(n, device=d) for n in (4, MIB) for d in ("cpu", "cuda:0", "cuda:1")]
    assert_arrives(batch, target, "start_copy")


@pytest.mark.two_gpus
def test_a_bare_cuda_is_resolved_at_the_call():
    with torch.cuda.device(1):
        prefetcher = Prefetcher([torch.ones(1)], "cuda")
    assert next(iter(prefetcher)).device == torch.device("cuda:1")
