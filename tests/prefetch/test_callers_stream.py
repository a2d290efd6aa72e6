"""Where the step's stream is idle, a small batch is uploaded in that stream."""

import pytest
import torch
from support import MIB, assert_same, by_to, stall
from torch.utils.data import DataLoader, TensorDataset

from mtc_loader import Prefetcher

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _warm():
    stall(milliseconds=1)


def small_batches(count=24):
    sizes = (1, 0, 4097, MIB // 8 + 3)
    return [[torch.rand(size) for size in sizes] + [torch.tensor(k)] for k in range(count)]


def segment_of(tensor):
    for segment in torch.cuda.memory_snapshot():
        if 0 <= tensor.data_ptr() - segment["address"] < segment["total_size"]:
            return segment
    return None


def after_idle_steps(batches, count):
    return [torch.cuda.synchronize() or next(batches) for _ in range(count)]


@pytest.mark.parametrize("is_default", [True, False])
def test_the_memory_of_an_idle_stream_is_used(is_default):
    source = small_batches()
    stream = torch.cuda.default_stream() if is_default else torch.cuda.Stream()
    with torch.cuda.stream(stream):
        seen = after_idle_steps(iter(Prefetcher(source, "cuda")), len(source))
        assert_same(seen, by_to(source, "cuda"))
    assert {segment_of(batch[0])["stream"] for batch in seen} == {stream.cuda_stream}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_lists_batches_of_a_few_mib_are_right_beside_idle_and_busy_steps(dtype):
    wide = [[torch.rand(MIB // 2 + k), torch.rand(301, 299).T] for k in range(24)]
    source = [batch + small for batch, small in zip(wide, small_batches(), strict=True)]
    seen, streams = [], []
    for index, batch in enumerate(Prefetcher(source, "cuda", dtype=dtype)):
        streams.append(segment_of(batch[0])["stream"])
        if index == 11:
            stall(milliseconds=20)
        seen.append([tensor.clone() for tensor in batch])
        if index != 11:
            torch.cuda.synchronize()
    assert_same(seen, [[x.to("cuda", dtype if x.ndim else None) for x in each] for each in source])
    assert streams[-1] == torch.cuda.current_stream().cuda_stream


def test_a_batch_that_was_read_inside_one_memory_pool_moves_to_the_one_it_is_taken_in():
    source, pools = small_batches(), [torch.cuda.MemPool(), torch.cuda.MemPool()]
    batches = iter(Prefetcher(source, "cuda", depth=2))
    for index, expected in enumerate(by_to(source, "cuda")):
        with torch.cuda.use_mem_pool(pools[index % 2]):
            (batch,) = after_idle_steps(batches, 1)
        assert_same(batch, expected)
        assert segment_of(batch[0])["segment_pool_id"] == pools[index % 2].id


def test_an_upload_does_not_queue_behind_a_busy_step():
    source = small_batches()
    batches = iter(Prefetcher(source, "cuda"))
    after_idle_steps(batches, 6)
    stall(milliseconds=1000)
    batch = next(batches)
    assert segment_of(batch[3])["stream"] != torch.cuda.current_stream().cuda_stream
    assert_same(batch, by_to(source[6], "cuda"))


@pytest.mark.parametrize("has_out", [False, True])
def test_a_batch_that_another_stream_takes_waits_for_its_upload_and_outlasts_that_step(has_out):
    table, side = TensorDataset(torch.arange(24.0)[:, None].repeat(1, 999)), torch.cuda.Stream()
    # A kernel's first launch can wait for the whole GPU, so the one that zeroes runs now.
    out = [torch.zeros(1, 999, device="cuda")]
    batches = iter(Prefetcher(DataLoader(table), "cuda", depth=2, out=out if has_out else None))
    after_idle_steps(batches, 7)[0][0].clone()
    with torch.cuda.stream(side):
        first = next(batches)[0].clone()
        batch = next(batches)[0]
        stall()
        second = batch.clone()
    del batch
    torch.cuda.current_stream().synchronize()
    others = [torch.zeros(999, device="cuda") for _ in range(64)]
    torch.cuda.synchronize()
    assert [first.unique().tolist(), second.unique().tolist()] == [[7], [8]]
    assert not any(each.any() for each in others)


@pytest.mark.parametrize("by_sampler", [False, True])
def test_pinned_memory_is_read_after_a_copy_that_was_queued_during_the_pull(by_sampler):
    pinned, sevens = torch.zeros(12, pin_memory=True), torch.full((12,), 7.0, device="cuda")

    class Filling:
        def to(self, *_, **__):
            stall(milliseconds=100)
            pinned.copy_(sevens, non_blocking=True)

    def indices():
        for row in range(12):
            if row == 7:
                Filling().to()
            yield [row]

    source = [[pinned[row : row + 1]] for row in range(12)]
    source[7].append(Filling())
    if by_sampler:
        source = DataLoader(TensorDataset(pinned), batch_sampler=indices())
    seen = after_idle_steps(iter(Prefetcher(source, "cuda")), 12)
    assert [batch[0].item() for batch in seen[7:]] == [7] * 5


def test_a_pull_inside_a_capture_is_no_part_of_the_graph():
    def indices():
        for row in range(24):
            yield [row]

    source = DataLoader(TensorDataset(torch.arange(24)), batch_sampler=indices())
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        batches = iter(Prefetcher(source, "cuda", depth=2))
        seen = after_idle_steps(batches, 6)
        scratch = seen[1][0] + 1
        torch.cuda.synchronize()  # A capture cannot wait for an upload.
        with torch.cuda.graph(graph, stream=stream):
            scratch.add_(1)
            seen.append(next(batches))
        assert [int(batch[0]) for batch in (*seen, *batches)] == list(range(24))


@pytest.mark.parametrize("rows", [100, 2500, 15000])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_tables_batches_are_right_beside_idle_and_busy_steps(rows, dtype):
    table = TensorDataset(torch.rand(14 * rows + 5, 64), torch.arange(14 * rows + 5))
    torch.manual_seed(0)
    expected, seen = torch.cat(list(DataLoader(range(len(table)), rows, True))), []
    torch.manual_seed(0)
    for index, batch in enumerate(Prefetcher(DataLoader(table, rows, True), "cuda", dtype=dtype)):
        if index % 7 == 5:
            stall(milliseconds=20)
        seen.append([tensor.clone() for tensor in batch])
        if index % 7 < 5:
            torch.cuda.synchronize()
    values, numbers = (torch.cat(column).cpu() for column in zip(*seen, strict=True))
    assert torch.equal(numbers, expected)
    assert torch.equal(values, table.tensors[0][expected].to(dtype))
