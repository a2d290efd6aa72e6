"""Ordering on a real GPU. Each test stalls a stream, so a missing wait gives wrong values."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import MIB, assert_same, eventually, run_script, stall, worker_loader
from torch.utils.data import DataLoader

from mtc_loader import _C, Prefetcher, start_copy

pytestmark = pytest.mark.gpu
sizes = pytest.mark.parametrize("size", [64, MIB])


def our_stream():
    return torch.cuda.ExternalStream(_C.upload_stream(0))


@pytest.fixture(autouse=True)
def _warm():
    """A kernel's first launch and a first allocation can wait for the whole GPU, hiding a fault."""
    batch = [torch.ones(size) for size in (64, MIB) for _ in range(8)]
    for independent in (False, True):
        results = start_copy(batch, "cuda", independent_outputs=independent).get()
        start_copy(results, "cpu").get()
    results[0].fill_(1).clone().sum().item()
    del results
    stall(milliseconds=1)
    torch.cuda.synchronize()


@sizes
@pytest.mark.parametrize("pinned_staging", [True, False])
def test_a_download_waits_for_the_work_that_fills_its_source(size, pinned_staging):
    source = torch.zeros(size, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        stall()
        source.fill_(7)
        handle = start_copy(source, "cpu", use_pinned_staging=pinned_staging)
    assert not handle.ready()
    assert handle.get().eq(7).all()


@sizes
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("target", ["cuda", "cpu"])
def test_a_pinned_source_is_read_after_the_copy_that_fills_it(size, step, target):
    pinned = torch.zeros(size, pin_memory=True)
    sevens = torch.full((size,), 7.0, device="cuda")
    stall()
    pinned.copy_(sevens, non_blocking=True)
    handle = start_copy(pinned.numpy()[::step], target)
    assert not handle.ready()
    eventually(handle.ready)
    assert handle.get().eq(7).all()


@sizes
def test_memory_that_the_user_registered_counts_as_pinned_on_a_new_thread(size):
    registered = torch.zeros(size)
    sevens = torch.full((size,), 7.0, device="cuda")
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(registered.data_ptr(), registered.nbytes, 0))
    try:
        stall()
        registered.copy_(sevens, non_blocking=True)
        with ThreadPoolExecutor(1) as pool:
            handle = pool.submit(start_copy, registered[1:], "cuda:0").result()
        assert not handle.ready()
        assert handle.get().eq(7).all()
    finally:
        torch.cuda.synchronize()
        runtime.cudaHostUnregister(registered.data_ptr())


@sizes
@pytest.mark.parametrize("independent", [False, True])
def test_an_upload_passes_queued_compute(size, independent):
    source = torch.rand(size)
    stalled = stall(milliseconds=1000)
    result = start_copy(source, "cuda", independent_outputs=independent).get()
    assert not stalled.query()
    assert_same(result, source.cuda())


def test_an_upload_passes_one_that_waits_for_compute():
    pinned = torch.ones(MIB, pin_memory=True)
    stalled = stall(milliseconds=1000)
    waiting = start_copy(pinned, "cuda")
    start_copy(torch.ones(MIB), "cuda").get()
    assert not stalled.query()
    assert not waiting.ready()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loaders_batches_wait_on_no_stream(workers):
    loader = DataLoader([torch.ones(MIB)] * 12, None, num_workers=workers, pin_memory=True)
    prefetcher = Prefetcher(loader, "cuda")
    list(prefetcher)
    batches = iter(prefetcher)
    next(batches)
    stalled = stall(milliseconds=2000)
    next(batches)
    eventually(lambda: batches.queue.waiting_uploads == 2 * workers)
    our_stream().synchronize()
    assert not stalled.query()


@sizes
def test_get_waits_for_the_upload(size):
    stalled = stall(our_stream())
    handle = start_copy(torch.ones(size), "cuda")
    assert not handle.ready()
    handle.get()
    assert stalled.query()


@pytest.mark.parametrize("background", [True, False])
def test_next_makes_the_stream_wait_and_not_the_host(background):
    source = torch.rand(64)
    stalled = stall(our_stream())
    stall(milliseconds=50)  # An idle stream would take the upload itself.
    batches = iter(Prefetcher([source], "cuda", background=background))
    seen = next(batches).clone()
    assert not stalled.query()
    assert torch.equal(seen.cpu(), source)


@sizes
@pytest.mark.parametrize("independent", [False, True])
def test_a_queued_read_sees_its_batch_after_it_is_dropped(size, independent):
    source = [torch.full((size,), float(k)) for k in range(8)]
    batches = iter(Prefetcher(source, "cuda", independent_outputs=independent))
    with torch.cuda.stream(torch.cuda.Stream()):
        seen = [torch.empty(size, device="cuda") for _ in source]
        stall()
        for into in seen:
            into.copy_(next(batches))
    torch.cuda.synchronize()
    assert_same([tensor.cpu() for tensor in seen], source)


@sizes
@pytest.mark.parametrize("independent", [False, True])
@pytest.mark.parametrize("third_stream", [False, True])
def test_an_output_is_not_reused_while_a_stream_reads_it(size, independent, third_stream):
    def upload(value):
        batch = [torch.full((size,), value), torch.ones(3, dtype=torch.int64)]
        return start_copy(batch, "cuda", independent_outputs=independent).get()[0]

    seen = torch.empty(size, device="cuda")
    output = upload(1.0)
    stream = torch.cuda.Stream() if third_stream else torch.cuda.current_stream()
    stall(stream)
    with torch.cuda.stream(stream):
        seen.copy_(output)
    if third_stream:
        output.record_stream(stream)
    del output
    later = [upload(2.0) for _ in range(16)]
    torch.cuda.synchronize()
    assert seen.eq(1).all()
    assert later[-1].eq(2).all()


def test_a_leaf_that_moved_itself_is_ready_on_another_stream():
    source = torch.zeros(64, device="cuda")
    side = torch.cuda.Stream()
    stall()
    source.fill_(7)
    batches = iter(Prefetcher([[source]], "cuda", background=True))
    with torch.cuda.stream(side):
        assert next(batches)[0].cpu().eq(7).all()


@pytest.mark.parametrize("depth", [None, 2])
def test_a_refilled_pinned_buffer_is_not_pulled_while_it_is_read(depth):
    def refill():
        buffer = torch.empty(MIB, pin_memory=True)
        for k in range(4):
            yield buffer.fill_(k)

    stall(our_stream())
    batches = Prefetcher(refill(), "cuda", depth=depth)
    assert [batch.mean().item() for batch in batches] == [0, 1, 2, 3]


@sizes
@pytest.mark.parametrize("busy", ["our stream", "the step's stream"])
def test_a_step_may_write_to_the_pinned_batch_that_it_was_just_given(size, busy):
    source, seen = [torch.full((size,), float(k)).pin_memory() for k in range(3)], []
    batches = iter(Prefetcher(source, "cuda"))
    for pinned in source:
        stall(our_stream() if busy == "our stream" else None, milliseconds=50)
        seen.append(next(batches))
        pinned.fill_(-1)
    assert [batch.unique().tolist() for batch in seen] == [[0], [1], [2]]


def test_a_slot_is_not_refilled_while_it_is_read():
    source = [torch.full((MIB // 8,), float(k)) for k in range(40)]
    prefetcher = Prefetcher(worker_loader(source), "cuda")
    list(prefetcher)
    stall(our_stream(), milliseconds=1000)
    assert_same([batch.cpu() for batch in list(prefetcher)], source)


def test_start_copy_inside_a_capture_is_refused():
    scratch = torch.ones(1, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        scratch.add_(1)
        with pytest.raises(RuntimeError, match="CUDA graph"):
            start_copy(torch.ones(1), "cuda")


def test_the_reader_has_the_callers_stream():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        batches = iter(Prefetcher((torch.cuda.current_stream() for _ in range(1)), "cuda", depth=2))
    assert next(batches) == side


@pytest.mark.parametrize("background", [True, False])
def test_a_step_that_never_synchronises_holds_depth_plus_three_batches(background):
    script = f"""
        source = (torch.full((8 * MIB,), float(k)) for k in range(40))
        prefetcher, sums = Prefetcher(source, device, depth=2, background={background}), []
        for batch in prefetcher:
            stall(milliseconds=40)
            sums.append(batch[:9].sum())
        assert torch.cuda.max_memory_reserved() <= (2 + 3.5) * batch.nbytes
        assert torch.stack(sums).tolist() == [9 * k for k in range(40)]
    """
    run_script(script, "cuda:0")


def test_the_wait_for_the_gpu_to_catch_up_counts_as_the_step():
    batches = iter(prefetcher := Prefetcher([torch.ones(2 * MIB)] * 4, "cuda"))
    next(batches)
    stalled = stall(milliseconds=1000)
    assert len([next(batches), next(batches)]) == 2
    assert stalled.query()
    assert prefetcher.stats().consumer_seconds > 0.5


def test_next_does_not_wait_for_a_workers_slot_to_be_read():
    prefetcher = Prefetcher(worker_loader([torch.ones(64)] * 20, persistent_workers=True), "cuda")
    list(prefetcher)
    batches = iter(prefetcher)
    next(batches)
    eventually(lambda: batches.queue.waiting_uploads == 2)
    stalled = stall(our_stream(), milliseconds=3000)
    for _ in range(4):
        next(batches)
    assert not stalled.query()


@pytest.mark.two_gpus
@pytest.mark.parametrize("current", [0, 1])
def test_the_reader_has_the_callers_gpu_and_its_stream_on_the_target(current):
    def source():
        yield torch.cuda.current_device(), torch.cuda.current_stream(side.device)

    side = torch.cuda.Stream(1 - current)
    with torch.cuda.stream(side), torch.cuda.device(current):
        batches = iter(Prefetcher(source(), side.device, depth=2))
    assert next(batches) == (current, side)


def test_a_pinned_batch_of_any_other_source_is_read_after_the_copy_that_fills_it():
    pinned = torch.zeros(MIB, pin_memory=True)
    sevens = torch.full((MIB,), 7.0, device="cuda")
    stall()
    source = (pinned.copy_(sevens, non_blocking=True) for _ in range(1))
    (batch,) = Prefetcher(source, "cuda")
    assert batch.eq(7).all()
