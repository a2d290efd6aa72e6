"""A download has the values of the moment of the call, and does not make the host wait."""

import pytest
import torch
from support import MIB, assert_same, eventually, run_script, stall

from mtc_loader import Prefetcher, start_copy

pytestmark = pytest.mark.gpu
# In the call, set aside, many and small, and too large to set aside.
SHAPES = {"small": [9, 0], "batch": [4 * MIB, 9], "many": [5] * 2000, "huge": [16 * MIB] * 9 + [9]}
shapes = pytest.mark.parametrize("shape", SHAPES)


def zeros(shape):
    """The first download loads the kernels and pins memory, which can wait for the GPU."""
    tensors = [torch.zeros(size, device="cuda") for size in SHAPES[shape]]
    for _ in range(2):
        _held = [start_copy(tensors, "cpu") for _ in range(2)]
        torch._foreach_add_(tensors, 0)
        torch.cuda.synchronize()
    return tensors


@shapes
@pytest.mark.parametrize("pinned", [True, False])
@pytest.mark.parametrize("background", [True, False])
def test_later_work_does_not_change_the_values(shape, pinned, background):
    weights, handles = zeros(shape), []
    stall(milliseconds=50)
    for _ in range(3):
        options = {"use_pinned_staging": pinned, "use_background_thread": background}
        handles.append(start_copy(weights, "cpu", **options))
        torch._foreach_add_(weights, 1)
    for step, handle in enumerate(handles):
        assert torch.cat(handle.get()).eq(step).all()


@shapes
def test_neither_starting_nor_dropping_waits_for_the_gpu(shape):
    weights = zeros(shape)
    stalled = stall(milliseconds=2000)
    kept = start_copy(weights, "cpu")
    start_copy(weights, "cpu")
    assert not stalled.query()
    assert not kept.ready()
    assert not torch.cat(kept.get()).any()


@shapes
def test_work_that_follows_the_call_does_not_hold_it_up(shape):
    handle = start_copy(zeros(shape), "cpu")
    stalled = stall(milliseconds=2000)
    handle.get()
    assert not stalled.query()


def test_a_dropped_download_writes_to_no_memory_that_has_been_reused():
    ones = torch.ones(MIB, device="cuda")
    start_copy(ones, "cpu").get()
    held = torch.cuda.memory_allocated()
    stall()
    start_copy(ones[:1000], "cpu")
    start_copy(ones, "cpu", use_background_thread=False)
    later = [torch.zeros(size, pin_memory=True) for size in (1000, MIB)]
    torch.cuda.synchronize()
    assert not torch.cat(later).any()
    eventually(lambda: torch.cuda.memory_allocated() <= held)


def test_unread_downloads_take_at_most_512_mib_of_the_gpu():
    source = torch.zeros(25 * MIB, device="cuda")
    _warm = [start_copy(source, "cpu", use_background_thread=False) for _ in range(8)]
    torch.cuda.synchronize()
    assert all(handle.get().shape == source.shape for handle in _warm)
    del _warm
    held = torch.cuda.memory_allocated()
    stall(milliseconds=1000)
    handles = [start_copy(source.add_(1), "cpu") for _ in range(8)]
    assert 4 * source.nbytes < torch.cuda.memory_allocated() - held <= 512 * MIB
    assert [handle.get().unique().item() for handle in handles] == list(range(1, 9))
    assert torch.cuda.memory_allocated() <= held


def test_a_full_gpu_downloads_all_the_same():
    script = """
        source = torch.zeros(50 * MIB, device=device)
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(300 * MIB / total)
        handle = start_copy(source, "cpu")
        source.add_(1)
        assert not handle.get().any()
    """
    run_script(script, "cuda:0")


@pytest.mark.parametrize("contiguous", [False, True])
def test_a_leaf_with_a_gradient_is_queued_too_and_keeps_its_graph(contiguous):
    weight = torch.nn.Parameter(torch.rand(3, 4, device="cuda"))
    for milliseconds in (1, 1000):
        stalled = stall(milliseconds=milliseconds)
        batch = [weight.sum() * milliseconds, weight.t(), weight, weight[:, ::2].t()]
        handle = start_copy(batch, "cpu", contiguous=contiguous)
        assert milliseconds == 1 or not (stalled.query() or handle.ready())
        results = handle.get()
        seen = [result.detach().clone() for result in results]
    expected = [leaf.cpu().contiguous() if contiguous else leaf.cpu() for leaf in batch]
    assert_same(results, expected)
    assert all(map(torch.equal, seen, expected))
    results[0].backward()
    assert weight.grad.eq(1000).all()


@pytest.mark.parametrize("background", [True, False])
def test_a_prefetcher_delivers_such_a_leaf_complete(background):
    weight = torch.ones(3, device="cuda", requires_grad=True)

    def losses():
        for k in range(4):
            stall(milliseconds=30)
            yield weight.sum() * k

    batches = Prefetcher(losses(), "cpu", background=background)
    assert [loss.item() for loss in batches] == [0, 3, 6, 9]
