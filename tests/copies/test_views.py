"""What the packing options do with `independent_outputs=False`, and what holds for all outputs."""

import io

import numpy as np
import pytest
import torch
from support import KIB, MIB, assert_same, by_to, send, send_counting, storage_of

from mtc_loader import Prefetcher, start_copy

VIEWS = {"independent_outputs": False}


def small_batch():
    dtypes = (torch.float32, torch.int64, torch.bool, torch.complex128)
    return [torch.ones(size, dtype=dtype) for size in (1, 7, 33) for dtype in dtypes]


def test_small_tensors_share_one_buffer_for_each_dtype_and_large_ones_own_theirs(device):
    batch = [*small_batch(), torch.ones(256 * KIB, dtype=torch.bool), torch.ones(64 * KIB + 1)]
    results, stats = send_counting(batch, device, **VIEWS)
    assert (stats.packed_tensors, stats.large_tensors, stats.own_to_leaves) == (13, 1, 0)
    assert len({storage_of(result) for result in results[:-1]}) == 4
    assert results[-1].untyped_storage().nbytes() == batch[-1].nbytes


@pytest.mark.parametrize("option", [{"pack_cpu_tensors": False, **VIEWS}, {}])
@pytest.mark.parametrize("way", ["prefetcher", "worker"])
def test_outputs_can_own_their_memory(device, option, way):
    batch = [*small_batch(), *(torch.rand(size) for size in range(1, 60_000, 300))]
    results = send(batch, device, way, **option)
    assert_same(results, by_to(batch, device))
    assert [r.untyped_storage().nbytes() for r in results] == [t.nbytes for t in batch]


@pytest.mark.parametrize("alignment", [1, 6, 16, 256, 4099, 2**70])
def test_offsets_are_aligned(device, alignment):
    results = send(
        small_batch(), device, "prefetcher", min_packed_alignment_bytes=alignment, **VIEWS
    )
    assert_same(results, by_to(small_batch(), device))
    for result in results:
        size = result.element_size()
        assert result.storage_offset() * size % (-(-alignment // size) * size) == 0
    assert any(result.storage_offset() for result in results) == (alignment < MIB)


@pytest.mark.parametrize(("limit", "buffers"), [(1, 10), (400, 10), (800, 5), (4000, 1)])
def test_no_packed_buffer_passes_the_chunk_limit(device, limit, buffers):
    batch = [torch.rand(100) for _ in range(10)]
    results = send(batch, device, "prefetcher", max_packed_chunk_bytes=limit, **VIEWS)
    assert_same(results, by_to(batch, device))
    assert len({storage_of(result) for result in results}) == buffers


def test_padding_holds_nothing_of_an_earlier_batch(device):
    ones, pair = [torch.full((4096,), 255, dtype=torch.uint8)], [torch.ones(1).byte()] * 2
    *_, result = Prefetcher([ones] * 8 + [pair], device, **VIEWS)
    assert result[0].untyped_storage().tolist() == [1] + [0] * 15 + [1]


def test_contiguous_makes_outputs_row_major(device, way):
    image = torch.rand(2, 3, 300, 300).to(memory_format=torch.channels_last)
    batch = [image, torch.rand(4, 5).t(), torch.rand(4, 5, requires_grad=True).t().detach()]
    results = send(batch, device, way, contiguous=True)
    assert_same(results, [tensor.to(device).contiguous() for tensor in batch])


def test_outputs_of_two_dtypes_can_be_saved_together(device, way):
    results = send(small_batch(), device, way, **VIEWS)
    file = io.BytesIO()
    torch.save(results, file)
    assert_same(torch.load(io.BytesIO(file.getvalue())), results)


def test_editing_an_output_leaves_its_siblings_gradient_alone(device, way):
    a, b = send([torch.ones(3), torch.ones(3)], device, way, **VIEWS)
    weight = torch.ones(3, device=device, requires_grad=True)
    loss = (weight * a).sum()
    b.add_(1)
    loss.backward()
    assert weight.grad.tolist() == [1, 1, 1]


def test_an_output_never_shares_or_inherits_an_earlier_ones_version(device):
    batch = [torch.ones(3) for _ in range(200)]
    aliases = []
    for _ in range(4):
        results = send(batch, device, "prefetcher")
        assert {result._version for result in results} == {0}
        for result in results:
            result.add_(1)
        aliases += [result.detach() for result in results[::3]]
        del results, result
        assert {alias._version for alias in aliases} == {1}


def test_first_use_under_inference_mode_does_not_spoil_training(device):
    prefetcher = Prefetcher([[torch.ones(3), torch.ones(MIB)]], device)
    with torch.inference_mode():
        assert all(tensor.is_inference() for tensor in next(iter(prefetcher)))
    for tensor in next(iter(prefetcher)):
        weight = torch.ones((), device=device, requires_grad=True)
        (tensor.add_(1) * weight).sum().backward()
        assert weight.grad == 2 * len(tensor)


def test_compiled_code_recompiles_no_more_than_with_to(device):
    batches = [[torch.ones(n + 2), torch.ones(n + 3, 4)] for n in range(8)]

    def compilations(feed):
        graphs = []
        torch.compiler.reset()
        step = torch.compile(
            lambda a, b: a.sum() + b.sum(), backend=lambda graph, _: graphs.append(graph) or graph
        )
        for batch in feed:
            step(*batch)
        return len(graphs)

    assert compilations(Prefetcher(batches, device)) <= compilations(by_to(batches, device))


def test_sharing_one_cpu_output_leaves_its_siblings_array_alone():
    first, second = start_copy([np.full(20_000, 7), np.full(20_000, 8)], "cpu", **VIEWS).get()
    assert storage_of(first) == storage_of(second)
    array = first.numpy()
    second.share_memory_()
    reusers = [torch.zeros(40_000, dtype=torch.int64) for _ in range(50)]
    assert (array == 7).all()
    assert (first.unique().tolist(), second.unique().tolist(), len(reusers)) == ([7], [8], 50)
