"""A `Pad` arrives as what padding by hand gives."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MIB, assert_same, send, send_counting, stall, worker_loader
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

from mtc_loader import Pad, Padded, Prefetcher, packed_collate, start_copy


def by_hand(pad):
    items = [torch.from_numpy(x.copy()) if isinstance(x, np.ndarray) else x for x in pad.tensors]
    sizes = torch.tensor([item.shape for item in items])
    multiples = pad.multiple_of
    if isinstance(multiples, int):
        multiples = (multiples, *[1] * (sizes.shape[1] - 1))
    shape = (sizes.amax(0) / torch.tensor(multiples)).ceil().long() * torch.tensor(multiples)
    values = torch.full([len(items), *shape], pad.value, dtype=items[0].dtype)
    for row, item in zip(values, items, strict=True):
        for dim, size in enumerate(item.shape):
            row = row.narrow(dim, 0 if pad.side == "right" else row.shape[dim] - size, size)
        row.copy_(item)
    return values, sizes


def assert_padded(got, pad, device, dtype=None):
    values, sizes = by_hand(pad)
    assert (type(got), got.side) == (Padded, pad.side)
    assert_same(got.values, values.to(device).to(dtype or values.dtype))
    assert_same(got.sizes, sizes.to(device))


@st.composite
def pads(draw):
    rank = draw(st.integers(1, 3))
    dtype = draw(
        st.sampled_from(
            [torch.bool, torch.uint8, torch.half, torch.float32, torch.int64, torch.complex128]
        )
    )
    size = st.sampled_from([0, 1, 2, 3, 4, 8, 17])
    dims = [draw(st.sampled_from([size, st.just(draw(size))])) for _ in range(rank)]
    items = []
    for _ in range(draw(st.integers(1, 5))):
        shape = [draw(dim) for dim in dims]
        item = torch.randint(100, [2 * size for size in reversed(shape)]).to(dtype)
        item = item[(slice(None, None, 2),) * rank].permute(*reversed(range(rank)))
        items.append(draw(st.sampled_from([item, item.contiguous(), item.numpy()])))
    multiple_of = draw(st.integers(1, 4) | st.tuples(*[st.integers(1, 4)] * rank))
    side = draw(st.sampled_from(["left", "right"]))
    value = draw(st.sampled_from([0, 1] if dtype == torch.bool else [0, 77]))
    return Pad(items, value, multiple_of=multiple_of, side=side)


@pytest.mark.filterwarnings("ignore:Casting complex")
@settings(max_examples=40)
@given(
    batch=st.lists(pads(), min_size=1, max_size=4),
    dtype=st.sampled_from([None, torch.bfloat16, torch.float64, torch.int16]),
    options=st.dictionaries(
        st.sampled_from(["independent_outputs", "pack_cpu_tensors", "use_pinned_staging"]),
        st.booleans(),
    ),
)
def test_pads_of_any_shape_arrive_padded(device, way, batch, dtype, options):
    beside = torch.arange(5)
    rules = dtype and {"pads": dtype}
    got = send({"x": beside, "pads": batch, "y": beside}, device, way, dtype=rules, **options)
    assert_same([got["x"], got["y"]], [beside.to(device)] * 2)
    for padded, pad in zip(got["pads"], batch, strict=True):
        assert_padded(padded, pad, device, dtype)


@pytest.mark.parametrize(("count", "longest"), [(2000, 20), (9, 2 * MIB // 80)])
def test_it_is_pad_sequence_on_the_packed_route(device, count, longest):
    items = [torch.rand(1 + index * 7919 % longest, 80) for index in range(count)]
    got, stats = send_counting(Pad(items, -1.5), device, "worker")
    assert_same(got.values, pad_sequence(items, True, -1.5).to(device))
    assert got.lengths.tolist() == [len(item) for item in items]
    assert (stats.worker_batches, stats.packed_tensors, stats.own_to_leaves) == (1, count, 0)


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_masks_are_true_where_there_is_data(device, side):
    items = [torch.ones(2, 3), torch.ones(4, 1), torch.ones(1, 2)]
    got = start_copy(Pad(items, multiple_of=3, side=side), device).get()
    assert_same(got.mask(), got.values.any(2))
    assert_same(got.mask(1), got.values.any(1))
    assert_same(got.mask(-1), got.mask(1))


@pytest.mark.parametrize("dim", [2, -3])
def test_a_mask_of_a_dimension_that_the_items_lack_names_their_rank(dim):
    got = start_copy(Pad([torch.ones(2, 3)]), "cpu").get()
    assert_same(got.mask(-2), got.mask(0))
    with pytest.raises(IndexError, match=f"from -2 to 1 for items of rank 2, got {dim}"):
        got.mask(dim)


def test_a_model_that_makes_a_mask_can_be_traced():
    got = start_copy(Pad([torch.ones(2), torch.ones(3)]), "cpu").get()
    traced = torch.fx.symbolic_trace(lambda values, sizes: Padded(values, sizes).mask())
    assert_same(traced(got.values, got.sizes), got.mask())


def test_an_empty_pad_has_no_rows(device, way):
    got = send(Pad([]), device, way)
    assert (got.values.shape, got.sizes.shape, got.mask().shape) == ((0, 0), (0, 1), (0, 0))
    assert got.values.device == got.sizes.device == device


def test_a_buffer_that_was_used_before_shows_no_old_bytes(device):
    full, sparse = (
        Pad([torch.full((MIB // 4,), 7)] * 4),
        Pad([torch.ones(MIB // 4).long(), *[torch.ones(0).long()] * 3]),
    )
    for pad in [full, sparse] * 3:
        assert_padded(start_copy(pad, device).get(), pad, device)


@pytest.mark.parametrize("value", [-0.0, 0.0, -torch.inf, 0.1, torch.tensor(2.5), np.float32(3)])
def test_the_value_keeps_its_bits(device, value):
    pad = Pad([torch.ones(1), torch.ones(3)], value)
    assert_padded(start_copy(pad, device, dtype=torch.half).get(), pad, device, torch.half)


def test_items_that_are_on_the_device_or_need_a_gradient_are_padded_by_torch(device):
    items = [torch.rand(size, device=device, requires_grad=True) for size in (1, 3)]
    got = start_copy(Pad(items), device, dtype=torch.float64).get()
    assert_same(got.values, pad_sequence(items, True).double())
    assert (got.sizes.dtype, got.sizes.device) == (torch.int64, device)
    got.values.sum().backward()
    assert items[1].grad.tolist() == [1, 1, 1]


HUGE = torch.zeros(1, 1).expand(2**21, 1)
BAD = {
    "rank 2, but": (Pad([torch.ones(1), torch.ones(1, 1)]), None),
    "dtype torch.int64, but": (Pad([torch.ones(1), torch.ones(1).long()]), None),
    "is a list": (Pad([torch.ones(1), [1.0]]), None),
    "no dimension": (Pad([torch.ones(())]), None),
    "-1 does not fit torch.uint8": (Pad([torch.ones(1).byte()], -1), None),
    "0.5 does not fit": (Pad([torch.ones(1).long()], 0.5), None),
    "nan does not fit": (Pad([torch.ones(1).long()], torch.nan), None),
    "1j does not fit": (Pad([torch.ones(1)], 1j), None),
    "does not fit torch.float16": (Pad([torch.ones(1)], -1e9), torch.half),
    "not for items of 1": (Pad([torch.ones(1)], multiple_of=(2, 2)), None),
    "1 TiB": (Pad([HUGE, HUGE.t()]), None),
    "limit of 1 TiB": (Pad([torch.ones(1)], multiple_of=2**70), None),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_pad_gets_an_error_that_names_its_place(device, way, case):
    pad, dtype = BAD[case]
    with pytest.raises((TypeError, ValueError), match=rf'batch\["text"\]\[0\]: .*{case}'):
        send({"x": torch.ones(1), "text": [pad]}, device, way, dtype=dtype)


@pytest.mark.parametrize("options", [{"side": "up"}, {"multiple_of": 0}, {"value": "0"}])
def test_a_bad_argument_is_refused_at_once(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Pad([], **options)


def test_without_a_prefetcher_a_pad_stays_a_pad():
    items = [torch.ones(2), np.ones(3, np.float32)]
    loader = DataLoader(
        items, 2, num_workers=1, collate_fn=packed_collate(lambda x: Pad(x, 5, side="left"))
    )
    for pad in (next(iter(loader)), pickle.loads(pickle.dumps(Pad(items, 5, side="left")))):
        assert (type(pad), pad.value, pad.side) == (Pad, 5, "left")
        assert_same(list(pad.tensors), items)


def test_a_padded_is_a_pytree_that_compiles_pickles_and_is_copied_again(device, way):
    pad = Pad([torch.ones(2), torch.ones(3)], side="left")
    padded = start_copy(pad, "cpu").get()
    assert_padded(send(padded, device, way), pad, device)
    assert_padded(pickle.loads(pickle.dumps(padded)), pad, "cpu")
    assert tree_map(torch.neg, padded).side == "left"
    total = torch.compile(
        lambda x: (x.values * x.mask()).sum(1) / x.lengths, backend="eager", fullgraph=True
    )
    assert total(padded).tolist() == [1, 1]


@pytest.mark.parametrize("key", ["audio", "sizes", torch.int64])
def test_a_padded_that_is_copied_again_keeps_its_sizes_whatever_is_cast(device, way, key):
    batch = {"audio": Pad([torch.ones(1601), torch.ones(3)])}
    rules = {key: torch.bfloat16}
    once = send(batch, device, way, dtype=rules)["audio"]
    twice = send(start_copy(batch, "cpu").get(), device, way, dtype=rules)["audio"]
    assert twice.lengths.tolist() == [1601, 3]
    assert_same([twice.values, twice.sizes], [once.values, once.sizes])


@pytest.mark.parametrize("name", ["values", "sizes"])
def test_excluding_a_key_of_the_same_name_leaves_no_part_of_out_stale(device, way, name):
    out = Padded(torch.zeros(1, 2, device=device), torch.zeros(1, 1, device=device).long())
    batch = {"audio": Pad([torch.ones(2)]), name: torch.ones(1)}
    send(batch, device, way, out={"audio": out}, exclude=[name])
    assert (out.values.tolist(), out.sizes.tolist()) == ([[1, 1]], [[2]])
    with pytest.raises(ValueError, match=r"batch\.values: the shape"):
        send(Pad([torch.ones(3)]), device, way, out=out)


@pytest.mark.gpu
def test_padded_batches_outlast_a_stalled_consumer():
    batches = [Pad([torch.full((size,), float(k)) for size in (5, MIB)], k) for k in range(12)]
    means = []
    for batch in Prefetcher(worker_loader(batches), "cuda"):
        stall(milliseconds=10)
        means.append(batch.values.double().mean())
    assert [mean.item() for mean in means] == list(range(12))


@pytest.mark.parametrize("is_plain", [True, False], ids=["by the engine", "by PyTorch"])
@pytest.mark.parametrize("labels", [[[4, 5], [], [6]], [[], [4, 5], [6]]], ids=str)
def test_an_item_without_values_has_no_say_in_the_dtype(device, way, labels, is_plain):
    rows = [torch.tensor(row) for row in labels]
    rows[2] = rows[2] if is_plain else torch.nn.Parameter(rows[2], requires_grad=False)
    padded = send(Pad(rows, -100), device, way)
    expected = torch.tensor([row + [-100] * (2 - len(row)) for row in labels])
    assert_same(padded.values, expected.to(device))
