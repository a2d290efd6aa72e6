"""`out=` writes a batch into the caller's tensors, and no byte beside them."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MIB, assert_same, library, numbered, send, stall
from torch.utils.data import DataLoader

from mtc_loader import Pad, Padded, Prefetcher, start_copy

GUARD = 0x5A
DTYPES = st.sampled_from([torch.uint8, torch.half, torch.float32, torch.int64, torch.complex128])


@st.composite
def places(draw):
    """A source, and what cuts its place out of a row of bytes."""
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 8]), max_size=3))
    order = draw(st.permutations(range(len(shape))))
    step, start, dtype = draw(st.integers(1, 2)), draw(st.integers(0, 3)), draw(DTYPES)

    def cut(row):
        sizes = [step * shape[dim] for dim in order]
        whole = row.view(dtype)[start : start + int(np.prod(sizes))].view(sizes)
        return whole[(slice(None, None, step),) * len(shape)].permute(list(np.argsort(order)))

    source = torch.randint(100, shape[::-1]).permute(list(reversed(range(len(shape)))))
    return source.to(draw(st.sampled_from([dtype, torch.int16]))), cut


@settings(max_examples=40)
@given(st.lists(places(), min_size=1, max_size=5))
def test_strided_views_of_one_storage_are_written_as_by_copy(device, way, cases):
    ours, expected = torch.full((2, len(cases), 2**17), GUARD, dtype=torch.uint8, device=device)
    out = [cut(row) for (_, cut), row in zip(cases, ours, strict=True)]
    got = send([source for source, _ in cases], device, way, out=out)
    for (source, cut), row in zip(cases, expected, strict=True):
        cut(row).copy_(source)
    assert torch.equal(ours, expected)
    assert all(leaf is place for leaf, place in zip(got, out, strict=True))


def test_many_leaves_and_a_large_one_are_written(device):
    batch = [torch.rand(size % 50) for size in range(2000)] + [torch.rand(3 * MIB + 1)]
    out = [torch.empty_like(leaf, device=device) for leaf in batch]
    assert_same(start_copy(batch, device, out=out).get(), [leaf.to(device) for leaf in batch])


def test_keys_match_in_any_order_and_other_leaves_come_from_the_batch(device, way):
    x, y = torch.rand(2), torch.rand(2)
    a, b = torch.zeros(2, 2, device=device)
    batch = {"x": x, "names": ["p", "q"], "id": 7, "y": [y], "kept": x}
    got = send(batch, device, way, out={"y": (b,), "x": a, "id": None}, exclude=["kept"])
    assert (got["x"] is a, got["y"][0] is b, got["names"], got["id"]) == (True, True, ["p", "q"], 7)
    assert_same([a.cpu(), b.cpu(), got["kept"]], [x, y, x])


def test_a_batch_is_padded_cast_transformed_and_written_in_that_order(device, way):
    out = Padded(torch.empty(2, 4, device=device), torch.empty(2, 1, device=device).long())
    pad = Pad([torch.tensor([1.001]), torch.tensor([2.0, 3.0])], -1, multiple_of=4)
    options = {"dtype": torch.bfloat16, "out": out}
    if way != "start_copy":
        options["transform"] = lambda x: Padded(x.values.float() + 0.001, x.sizes)
    got = send(pad, device, way, **options)
    expected = torch.tensor([[1.0, -1, -1, -1], [2, 3, -1, -1]], device=device)
    assert got.values is out.values
    assert_same(out.values, expected + 0.001 * (way != "start_copy"))
    assert out.lengths.tolist() == [1, 2]


class Hiding:
    def __init__(self, tensor):
        self.tensor = tensor

    def to(self, device):
        return Hiding(self.tensor.to(device))


def test_what_out_cannot_take_is_refused(device):
    out = torch.zeros(2, device=device)
    with pytest.raises(ValueError, match="register_container"):
        start_copy(Hiding(torch.ones(2)), device, out=Hiding(out))
    with pytest.raises(ValueError, match="detach it"):
        start_copy(torch.ones(2, requires_grad=True), device, out=out)
    assert (out.any(), out.requires_grad) == (False, False)


def bad_outs(device):
    row = torch.zeros(8, device=device)
    with torch.inference_mode():
        frozen = row[:2].clone()
    return {
        r'"b"\]\[0\]: the shape is \[2\]': [row[:3]],
        r'"b"\]\[0\]: out has no tensor': [None, row[:2]],
        r'"b"\]: out has no tensor': None,
        r'"b"\]\[1\]: out has a tensor here': [row[:2], row[2:4]],
        r'"b"\]: this is a tensor in only one': row[:2],
        r'"b"\]\[0\]: .* is on meta': [row[:2].to("meta")],
        r'"b"\]\[0\]: .* overlaps': [row[:1].expand(2)],
        r'"b"\]\[0\]: .* requires a gradient': [row[:2].clone().requires_grad_()],
        r'"b"\]\[0\]: .* inference mode': [frozen],
        r'"b"\]\[0\]: .* conjugate': [row[:2].cfloat().conj()],
        r'"b"\]: .* register_container': Hiding(row[:2]),
    }


def test_a_difference_is_named_and_nothing_is_written(device, way):
    first = torch.zeros(2, device=device)
    for message, second in bad_outs(device).items():
        with pytest.raises(ValueError, match=message):
            send(
                {"a": torch.ones(2), "b": [torch.ones(2)]},
                device,
                way,
                out={"a": first, "b": second},
            )
    assert not first.any()


def test_tensors_that_share_a_byte_are_refused(device):
    row = torch.zeros(16, device=device)
    for out in ([row[:4], row[3:7]], [row[:4], row[:4]], [row[:8:2], row[6:10]]):
        with pytest.raises(ValueError, match="overlaps"):
            start_copy([torch.ones(4)] * 2, device, out=out)
    with pytest.raises(ValueError, match="overlaps"):
        start_copy(torch.ones(3, 3), device, out=row.as_strided((3, 3), (2, 1)))
    assert not row.any()


def test_a_batch_that_lies_in_out_is_read_before_it_is_written(device):
    a, b = torch.zeros(MIB, device=device), torch.ones(MIB, device=device)
    start_copy([b, a], device, out=[a, b]).get()
    assert (a.min().item(), b.max().item()) == (1, 0)


def test_autograd_notices_that_a_saved_tensor_was_overwritten(device):
    weight, out = torch.ones(2, device=device, requires_grad=True), torch.ones(2, device=device)
    loss = (weight * out).sum()
    start_copy(torch.rand(2), device, out=out).get()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_out_changes_only_in_next_and_a_misfit_is_an_error_in_its_place(device):
    out = torch.zeros(1, dtype=torch.int64, device=device)
    source = numbered(30)
    source[20] = torch.ones(2)
    batches = iter(Prefetcher(source, device, out=out))
    assert [batch.item() for batch in itertools.islice(batches, 20)] == list(range(20))
    with pytest.raises(ValueError, match="shape"):
        next(batches)
    assert [out.item() for _ in batches] == list(range(21, 30))


def test_a_loader_that_looks_ahead_does_not_overwrite_the_batch_in_use(device):
    loader = library("accelerate.data_loader").DataLoaderShard(torch.arange(8), batch_size=1)
    out = torch.zeros(1, dtype=torch.int64, device=device)
    prefetcher = Prefetcher(loader, device, out=out, transform=torch.neg)
    assert [(batch is out, batch.item()) for batch in prefetcher] == [(True, -k) for k in range(8)]


def test_spawned_workers_are_not_sent_out_or_the_transform(device):
    loader = DataLoader(range(2), num_workers=1, multiprocessing_context="spawn")
    out = torch.zeros(1, device=device)
    prefetcher = Prefetcher(loader, device, out=out, transform=lambda x: x + 1)
    assert [batch.item() for batch in prefetcher] == [1, 2]
    assert prefetcher.stats().worker_batches == 2


@pytest.mark.gpu
def test_writes_follow_the_work_that_is_queued_and_the_host_does_not_wait():
    out, other = torch.zeros(1, dtype=torch.int64, device="cuda"), torch.cuda.Stream()
    # The first round loads kernels and gets memory, which does wait.
    for milliseconds in (1, 1000):
        stalled = stall(milliseconds=milliseconds)
        seen = [batch.clone() for batch in Prefetcher(numbered(6), "cuda", out=out)]
        handle = start_copy(torch.tensor([9]), "cuda", out=out)
        with torch.cuda.stream(other):
            result, progress = handle.get(), (stalled.query(), handle.ready())
            assert result.item() == 9
        assert torch.cat(seen).tolist() == list(range(6))
    assert progress == (False, False)


@pytest.mark.gpu
def test_a_download_is_written():
    out = torch.zeros(MIB).pin_memory()
    values = torch.rand(MIB, device="cuda")
    assert start_copy(values, "cpu", out=out).get() is out
    assert_same(out, values.cpu())


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*Profiler clears")
@pytest.mark.parametrize("option", ["out", "dtype", "pad"])
def test_two_hundred_leaves_take_one_launch(option):
    leaves = [torch.rand(size % 50 + 1) for size in range(200)]
    options = {"out": [x.cuda() for x in leaves], "dtype": torch.float64}
    with torch.profiler.profile() as profile:
        if option == "pad":
            start_copy(Pad(leaves), "cuda").get()
        else:
            start_copy(leaves, "cuda", **{option: options[option]}).get()
        torch.cuda.synchronize()
    launches = [event for event in profile.events() if event.name == "cudaLaunchKernel"]
    assert len(launches) == 1 or int(torch.version.cuda.split(".")[0]) < 13
    assert launches
