"""With default options, an output behaves like the result of `.to(device, copy=True)`."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from support import MIB, assert_same, by_to, eventually, run_script, send, stall, worker_loader
from torch.utils.data import DataLoader

from mtc_loader import Prefetcher, packed_collate, register_container, start_copy

SECRET = b"another sample's bytes"


def many(seed=0, count=200):
    """Enough small tensors for the reserve, in sizes that it has and that it has not."""
    sizes = [(seed + 37 * index) % 300 for index in range(count)] + [0, 5000, 0]
    dtypes = [torch.float32, torch.int64, torch.uint8]
    return [torch.full((n,), seed + k % 99).to(dtypes[k % 3]) for k, n in enumerate(sizes)]


@pytest.fixture(params=["numpy", "prefetcher", "ahead", "worker", "packed_collate", "download"])
def move(request, device):
    """Each way in which small tensors travel together."""
    if request.param == "download" and device.type == "cpu":
        pytest.skip("needs a CUDA device")
    return {
        "numpy": lambda batch: start_copy([x.numpy() for x in batch], device).get(),
        "prefetcher": lambda batch: send(batch, device, "prefetcher"),
        "ahead": lambda batch: send(batch, device, "prefetcher", background=True),
        "worker": lambda batch: send(batch, device, "worker"),
        "packed_collate": lambda batch: next(
            iter(DataLoader([batch], None, num_workers=1, collate_fn=packed_collate(list)))
        ),
        "download": lambda batch: start_copy(by_to(batch, device), "cpu").get(),
    }[request.param]


@pytest.mark.parametrize("count", [0, 1, 200])
def test_each_output_has_a_storage_of_its_own_size(move, count):
    batch = many(count=count)
    results = move(batch)
    assert [(x.dtype, x.tolist()) for x in results] == [(x.dtype, x.tolist()) for x in batch]
    facts = [(x.untyped_storage().nbytes(), x.storage_offset()) for x in results]
    assert facts == [(x.nbytes, 0) for x in batch]


def test_growing_or_freeing_one_output_leaves_the_others_alone(move):
    grown, freed, empty, *others = move([torch.ones(n) for n in (4, 4, 0, 4, 4, 4)])
    grown.resize_(64).fill_(7)
    freed.untyped_storage().resize_(0)
    torch.cat([torch.full((4,), 9.0, device=empty.device)], out=empty)
    assert [x.tolist() for x in (empty, *others)] == [[9] * 4] + [[1] * 4] * 3


def test_an_exported_output_holds_no_byte_of_another(move):
    first, *_ = move([torch.zeros(4).byte(), *[torch.tensor(list(SECRET)).byte()] * 5])
    torch.save(first, file := io.BytesIO())
    copied = bytes(copy.deepcopy(first).untyped_storage().cpu().tolist())
    assert not [data for data in (file.getvalue(), pickle.dumps(first), copied) if SECRET in data]


def test_sharing_one_output_leaves_an_array_over_another_attached():
    first, second = start_copy([np.zeros(4), np.zeros(4)], "cpu").get()
    array = second.numpy()
    first.share_memory_()
    second.add_(1)
    assert array.tolist() == [1] * 4


@pytest.mark.parametrize("alignment", [16, 4096])
def test_widened_outputs_own_their_memory_and_touch_no_other(device, way, alignment):
    batch = [torch.full((n % 50,), n % 7).half() for n in range(200)]
    results = send(batch, device, way, dtype=torch.float64, min_packed_alignment_bytes=alignment)
    assert_same(results, [x.to(device).double() for x in batch])
    assert [x.untyped_storage().nbytes() for x in results] == [x.nbytes for x in results]


@pytest.mark.parametrize("background", [False, True])
def test_unflatten_sees_the_final_address_and_values(device, background):
    class Noted:
        def __init__(self, tensors):
            self.tensors = tensors
            self.facts = [(x.data_ptr(), x.sum().item()) for x in tensors]

    register_container(Noted, lambda x: (x.tensors, None), lambda tensors, _: Noted(tensors))
    source = [Noted(many(seed, 40)) for seed in range(4)]
    for noted in Prefetcher(source, device, background=background):
        assert noted.facts == Noted(noted.tensors).facts


def feeds(source):
    return {
        "start_copy": lambda: (start_copy(batch, "cuda").get() for batch in source),
        "on demand": lambda: Prefetcher(source, "cuda"),
        "ahead": lambda: Prefetcher(source, "cuda", background=True),
        "workers": lambda: Prefetcher(worker_loader(source, 2), "cuda"),
    }


@pytest.mark.gpu
@pytest.mark.parametrize("streams", ["default", "side", "changing"])
@pytest.mark.parametrize("feed", feeds([]))
def test_a_block_is_not_written_while_queued_work_reads_its_last_owner(feed, streams):
    source, seen, side = [many(seed) for seed in range(24)], [], torch.cuda.Stream()
    batches = iter(feeds(source)[feed]())
    for index in range(len(source)):
        is_side = streams == "side" or (streams == "changing" and index % 3 == 0)
        with torch.cuda.stream(side if is_side else None):
            batch = next(batches)
            stall(milliseconds=5 * (index % 4))
            seen.append(torch.cat([x.view(torch.uint8) for x in batch if len(x)]))
            del batch
    torch.cuda.synchronize()
    expected = [torch.cat([x.view(torch.uint8) for x in batch if len(x)]) for batch in source]
    assert_same(by_to(seen, "cpu"), expected)


@pytest.mark.gpu
def test_get_passes_queued_compute_and_its_outputs_are_complete_on_any_stream():
    side = torch.cuda.Stream()
    for seed in range(4):
        by_to(start_copy(many(seed), "cuda").get(), "cpu")
    stalled = stall(milliseconds=3000)
    for seed in range(4):
        results = start_copy(many(seed), "cuda").get()
        with torch.cuda.stream(side):
            assert_same(by_to(results, "cpu"), many(seed))
    assert not stalled.query()


@pytest.mark.gpu
def test_the_reserve_is_small_and_is_given_back():
    script = """
        batch = [np.ones(1000)] * 900
        for _ in range(20):
            start_copy(batch, device).get()
        eventually(lambda: torch.cuda.memory_allocated() > 0)
        assert torch.cuda.memory_allocated() <= 8 * MIB
        eventually(lambda: torch.cuda.memory_allocated() == 0)
    """
    run_script(script, "cuda:0")


@pytest.mark.gpu
def test_an_output_is_freed_as_it_is_dropped():
    """A later free could act on a recorded stream that is gone, or forget it in a user's pool."""
    for _ in range(12):
        batch = start_copy([torch.ones(9) for _ in range(64)], "cuda").get()
        before = torch.cuda.memory_stats()["allocation.all.freed"]
        del batch
        assert torch.cuda.memory_stats()["allocation.all.freed"] >= before + 64


@pytest.mark.gpu
def test_the_reserve_may_expire_while_its_frees_wait_for_the_gil():
    script = """
        torch._C._activate_gpu_trace()  # Each free then calls Python.
        source = [[torch.full((9,), k) for _ in range(64)] for k in range(9)]
        for k, batch in enumerate(Prefetcher(source, device, background=True)):
            assert torch.cat(batch).unique().tolist() == [k]
            busy_until = time.monotonic() + (1.15 if k == 5 else 0)
            time.sleep(0.02)
            while time.monotonic() < busy_until:
                pass
    """
    run_script(script, "cuda:0")


@pytest.mark.gpu
def test_a_batch_that_outlives_its_loop_during_another_threads_capture_is_right():
    script = """
        def first(value):
            source = [[torch.full((99,), value) for _ in range(64)]]
            return next(iter(Prefetcher(source, device, background=True)))

        def capture():
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                scratch.add_(1)
                began.set()
                may_end.wait()

        began, may_end, graph = threading.Event(), threading.Event(), torch.cuda.CUDAGraph()
        scratch = torch.cat(first(0)).add_(1)
        stall(milliseconds=1)
        (thread := threading.Thread(target=capture)).start()
        began.wait()
        stall(milliseconds=1000)
        kept = first(1)
        may_end.set()
        thread.join()
        later = [first(2) for _ in range(6)]
        assert torch.cat(kept).unique().tolist() == [1]
    """
    run_script(script, "cuda:0")


@pytest.mark.gpu
def test_a_delivery_that_is_interrupted_may_go_on_in_another_stream():
    class Box:
        def __init__(self, tensors):
            self.tensors = tensors

    def rebuild(tensors, _):
        if interrupts:
            raise interrupts.pop()
        return Box(tensors)

    interrupts, side = [], torch.cuda.Stream()
    register_container(Box, lambda box: (box.tensors, None), rebuild)
    source = [Box([torch.full((99,), 7 + k) for _ in range(8)]) for k in range(3)]
    with Prefetcher(source, "cuda", background=True) as prefetcher:
        batches = iter(prefetcher)
        with torch.cuda.stream(side):  # A first launch or allocation can wait for the whole GPU.
            first = torch.cat(next(batches).tensors).cpu()
        stall()
        interrupts.append(KeyboardInterrupt())
        with pytest.raises(KeyboardInterrupt):
            next(batches)
        with torch.cuda.stream(side):
            assert_same(torch.cat(next(batches).tensors).cpu(), first + 1)


@pytest.mark.gpu
def test_batches_that_are_received_while_another_thread_captures_are_right():
    script = """
        from test_outputs import many
        began, ended = threading.Event(), threading.Event()
        def capture():
            with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                scratch.add_(1)
                began.set()
                ended.wait()
        scratch, source = torch.zeros(1, device=device), [many(seed) for seed in range(12)]
        batches, seen = iter(Prefetcher(source, device)), []
        (thread := threading.Thread(target=capture)).start()
        began.wait()
        for index in range(12):
            stall(milliseconds=100 if index < 6 else 0)
            seen.append(next(batches))
            if index == 2:
                ended.set()
                thread.join()
        assert_same(by_to(seen, "cpu"), source)
    """
    run_script(script, "cuda:0")


@pytest.mark.gpu
def test_keeping_the_labels_does_not_keep_the_features():
    source = [[torch.rand(200, 256)] * 5 + [torch.rand(4)] for _ in range(20)]
    before = torch.cuda.memory_allocated()
    labels = [batch[-1] for batch in Prefetcher(source, "cuda")]
    torch.cuda.synchronize()
    eventually(lambda: torch.cuda.memory_allocated() - before < MIB // 4)
    assert_same(by_to(labels, "cpu"), [batch[-1] for batch in source])
