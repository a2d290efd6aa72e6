"""`dtype=` gives the bits of `leaf.to(device).to(dtype)`."""

import collections
import itertools
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MIB, assert_same, by_to, send, send_counting, stall, worker_loader
from torch.utils.data import DataLoader, TensorDataset

from mtc_loader import Prefetcher, packed_collate, start_copy

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
OTHERS = [torch.complex64, torch.float8_e4m3fn, torch.uint16]


def hard_values(dtype):
    """Every tie of both 16-bit formats with its neighbours, subnormals, infinities and overflow."""
    if dtype == torch.bool:
        return torch.arange(300) % 3 == 0
    if dtype in INTEGERS or dtype == torch.uint16:
        near = torch.tensor(
            [
                0,
                *(
                    2**bit + 2 ** (bit - k)
                    for bit in range(63)
                    for k in (0, 8, 11, 24, 53)
                    if 0 < k <= bit
                ),
                *(2**bit for bit in range(63)),
            ]
        )
        return torch.cat([sign * near + step for sign in (1, -1) for step in (-1, 0, 1)]).to(dtype)
    patterns = torch.arange(-(2**15), 2**15).short()
    values = [
        torch.tensor(
            [0.0, -0.0, 1e-45, 7e-46, 1e-310, 65519.9, 65520, 3.4e38, 1e39, 1e300],
            dtype=torch.float64,
        )
    ]
    for narrow in FLOATS[:2]:
        exact = patterns.view(narrow).double()
        ties = (exact[1:] + exact[:-1]) / 2
        values += [
            exact,
            *(ties * (1 + step) for step in (0, 2**-23, -(2**-23), 2**-40, -(2**-40))),
        ]
    return torch.cat(values).to(dtype)


def without_nan_payloads(tensor):
    if tensor.dtype not in FLOATS:
        return tensor
    return tensor.clone().masked_fill_(tensor.isnan(), torch.nan)


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("source", [*FLOATS, *INTEGERS, *OTHERS], ids=str)
def test_every_cast_gives_the_bits_of_to(device, way, source):
    values = hard_values(source)
    targets = {str(dtype): dtype for dtype in [*FLOATS, *INTEGERS, *OTHERS]}
    leaves = [values, values[7:140], values[1::3]]
    result = send(dict.fromkeys(targets, leaves), device, way, dtype=targets)
    for name, dtype in targets.items():
        for got, leaf in zip(result[name], leaves, strict=True):
            expected = leaf.to(device, copy=way != "start_copy").to(dtype)
            if device.type == "cpu" and dtype not in FLOATS and source not in INTEGERS:
                # Out of range, the CPU's own result depends on the strides.
                fits = leaf.double().abs().lt(100) & leaf.double().ge(0)
                got, expected = got.double()[fits], expected.double()[fits]
            assert_same(without_nan_payloads(got), without_nan_payloads(expected))


@st.composite
def strided(draw):
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 7, 50]), max_size=3))
    order = draw(st.permutations(range(len(shape))))
    step = draw(st.integers(1, 2))
    dtype = draw(st.sampled_from([torch.uint8, torch.int64, torch.float16, *FLOATS[2:]]))
    whole = (torch.rand([step * shape[dim] for dim in order], dtype=torch.float64) * 250).to(dtype)
    leaf = whole[(slice(None, None, step),) * len(shape)].permute(list(np.argsort(order)))
    return leaf.numpy() if draw(st.booleans()) and leaf.numel() else leaf


@settings(max_examples=60)
@given(
    leaves=st.lists(strided(), max_size=6),
    dtype=st.sampled_from([*FLOATS, torch.int32]),
    options=st.dictionaries(
        st.sampled_from(["independent_outputs", "pack_cpu_tensors", "use_pinned_staging"]),
        st.booleans(),
    ),
)
def test_leaves_of_any_strides_keep_the_layout_of_to(device, leaves, dtype, options):
    got = send({"all": leaves}, device, "prefetcher", dtype={"all": dtype}, **options)["all"]
    assert_same(got, [leaf.to(dtype) for leaf in by_to(leaves, device, copy=True)])


def test_arrays_that_are_reversed_swapped_or_unaligned_are_cast(device, way):
    values = np.arange(50_000, dtype=np.float32) / 7
    unaligned = np.frombuffer(b"x" + values.tobytes(), np.float32, offset=1)
    arrays = [values[::-1], values.astype(">f4"), unaligned]
    for dtype in (torch.float16, torch.float64):
        expected = [torch.tensor(array.astype("=f4").copy()).to(device, dtype) for array in arrays]
        assert_same(send(arrays, device, way, dtype=dtype), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_leaf_of_many_slices_is_cast(device, way, dtype):
    images = torch.rand(3, 5, MIB // 3 + 1).permute(1, 2, 0)
    leaves = [images, images[1:, ::2]]
    assert_same(send(leaves, device, way, dtype=dtype), [x.to(device).to(dtype) for x in leaves])


@dataclass
class Target:
    boxes: torch.Tensor
    scores: torch.Tensor


def test_one_dtype_is_for_floats_and_the_nearest_name_wins_over_a_dtype(device, way):
    x, n = torch.rand(3), torch.arange(3)
    batch = {"n": n, "x": x, "targets": [{"n": n, "t": Target(x, x)}], "kept": x, "after": x}
    plain = send(batch, device, way, dtype=torch.half)
    assert (plain["n"].dtype, plain["x"].dtype) == (torch.int64, torch.half)
    rules = {torch.float32: torch.bfloat16, "targets": torch.half, "boxes": torch.float64}
    got = send(batch, device, way, dtype=rules, exclude=["kept"])
    (inner,) = got["targets"]
    leaves = [got["n"], got["x"], inner["n"], inner["t"].boxes, inner["t"].scores, got["after"]]
    dtypes = [torch.int64, torch.bfloat16, torch.half, torch.float64, torch.half, torch.bfloat16]
    assert [leaf.dtype for leaf in leaves] == dtypes
    assert_same(got["kept"], x)


def test_casts_stay_on_the_packed_route(device):
    batch = {"wide": torch.rand(4).double(), "narrow": torch.rand(4).half()}
    _, stats = send_counting(batch, device, "worker", dtype=torch.float32)
    assert (stats.worker_batches, stats.packed_tensors, stats.own_to_leaves) == (1, 2, 0)


def test_leaves_that_move_themselves_or_are_there_already_are_cast(device):
    weight = torch.nn.Parameter(torch.rand(3))
    leaves = [weight, torch.rand(3, device=device), torch.rand(3, 3).to_sparse()]
    got = start_copy(leaves, device, dtype=torch.float64).get()
    assert [(leaf.device, leaf.dtype) for leaf in got] == [(device, torch.float64)] * 3
    got[0].sum().backward()
    assert_same(weight.grad, torch.ones(3))


def test_a_tables_rows_are_cast(device):
    table = TensorDataset(torch.rand(40, 3).double(), torch.arange(40, dtype=torch.uint8))
    rules = {torch.float64: torch.float32, torch.uint8: torch.int64}
    expected = [[x.float(), y.long()] for x, y in by_to(list(DataLoader(table, 3)), device)]
    assert_same(list(Prefetcher(DataLoader(table, 3), device, dtype=rules)), expected)


@pytest.mark.parametrize("collate", [None, packed_collate()])
def test_persistent_workers_send_their_own_dtypes_afterwards(device, collate):
    rows = torch.rand(8, 3)
    loader = DataLoader(rows, 2, num_workers=1, persistent_workers=True, collate_fn=collate)
    halves = torch.cat(list(Prefetcher(loader, device, dtype=torch.half)))
    assert_same(halves, rows.to(device).half())
    assert_same(torch.cat(list(loader)), rows)


def test_the_option_survives_pickling(device):
    prefetcher = Prefetcher([{"x": torch.ones(1)}], device, dtype={"x": torch.int8})
    assert next(iter(pickle.loads(pickle.dumps(prefetcher))))["x"].dtype == torch.int8


@pytest.mark.parametrize(
    "dtype", ["half", np.float32, {"x": "half"}, {np.float64: torch.half}, [torch.half]]
)
def test_a_bad_option_is_refused(dtype):
    with pytest.raises(TypeError, match="dtype"):
        start_copy(torch.ones(1), "cpu", dtype=dtype)


@pytest.mark.gpu
def test_flushing_subnormals_on_the_host_changes_nothing():
    tiny = torch.tensor([1e-40, -3e-42], dtype=torch.float64)
    expected = tiny.cuda().float()
    torch.set_flush_denormal(True)
    try:
        got = start_copy(tiny, "cuda", dtype=torch.float32).get()
    finally:
        torch.set_flush_denormal(False)
    assert_same(got, expected)


@pytest.mark.gpu
def test_a_download_is_cast(way):
    leaves = [torch.rand(5, device="cuda"), torch.rand(MIB, device="cuda")]
    got = send(leaves, "cpu", way.replace("worker", "prefetcher"), dtype=torch.half)
    assert_same(got, [leaf.cpu().half() for leaf in leaves])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.half, torch.float64, torch.int32])
def test_pinned_memory_that_the_stream_is_filling_is_cast_afterwards(dtype):
    pinned, values = torch.zeros(MIB).pin_memory(), torch.full((MIB,), 3.0, device="cuda")
    stall()
    pinned.copy_(values, non_blocking=True)
    assert_same(start_copy(pinned, "cuda", dtype=dtype).get(), values.to(dtype))


@pytest.mark.gpu
def test_a_cast_by_torch_is_ordered_for_every_stream_that_asks():
    values = torch.rand(MIB) * 100
    handle = start_copy(values, "cuda", dtype=torch.int32)
    expected = values.cuda().int()
    stall()
    handle.get()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same(handle.get().clone(), expected)


@pytest.mark.gpu
def test_widened_batches_outlast_a_stalled_consumer():
    batches = [[torch.full((size,), k, dtype=torch.uint8) for size in (5, MIB)] for k in range(12)]
    sums = []
    for batch in Prefetcher(worker_loader(batches), "cuda", dtype={torch.uint8: torch.float64}):
        stall(milliseconds=10)
        sums += [leaf.mean() for leaf in batch]
    assert [x.item() for x in sums] == [k for k, _ in itertools.product(range(12), range(2))]


Pair = collections.namedtuple("Pair", "images weights")


@pytest.mark.parametrize("kind", [list, tuple, lambda items: Pair(*items)])
def test_an_integer_names_a_position_in_the_batch_itself_and_in_nothing_deeper(device, way, kind):
    batch = kind([[torch.rand(2), torch.rand(2)], [torch.rand(2), torch.rand(2)]])
    results = send(batch, device, way, dtype={0: torch.float16})
    assert [[x.dtype for x in part] for part in results] == [
        [torch.float16] * 2,
        [torch.float32] * 2,
    ]


def test_a_key_that_matches_nothing_is_warned_of_once(device, way, recwarn):
    batch, casts = (
        {"images": torch.rand(2)},
        {"images": torch.half, f"imgs {way} {device}": torch.half},
    )
    casts[torch.float64] = torch.float32  # A dtype that is absent is no mistake.
    prefetcher = Prefetcher(
        worker_loader([batch] * 2) if way == "worker" else [batch] * 2, device, dtype=casts
    )
    for _ in range(2):
        start_copy(batch, device, dtype=casts).get() if way == "start_copy" else list(prefetcher)
    (said,) = [str(each.message) for each in recwarn if "dtype" in str(each.message)]
    assert f": 'imgs {way} {device}'." in said


@pytest.mark.parametrize("value", [torch.channels_last, "false", 2, [True]], ids=str)
def test_a_flag_that_is_no_truth_value_is_refused(value):
    with pytest.raises(TypeError, match="contiguous must be True or False"):
        Prefetcher([], "cpu", contiguous=value)
    with pytest.raises(TypeError, match="use_background_thread must be True or False"):
        start_copy([], "cpu", use_background_thread=value)
