import warnings

import numpy as np
import pytest
import torch
from support import MIB, assert_arrives, assert_same, raw_bytes, send, send_counting, worker_loader

from mtc_loader import start_copy

DTYPES = [
    getattr(torch, name)
    for name in [
        "bool",
        "uint8",
        "int16",
        "uint16",
        "uint64",
        "float16",
        "bfloat16",
        "float8_e4m3fn",
        "float64",
    ]
] + [torch.complex64, torch.complex128]


class Tagged(torch.Tensor):
    pass


def layouts(side):
    base = torch.rand(side, side)
    return [
        base.t(),
        base[::2, 1::3],
        base[:, :2].t(),
        base[0].expand(side, side),
        base.unfold(0, 3, 1),
        torch.rand(2, 3, side, side).to(memory_format=torch.channels_last)[:, :, 1:],
        torch.rand(2, 3, side, 5).to(memory_format=torch.channels_last),
        base[3, 3],
        base[:0].t(),
    ]


@pytest.mark.parametrize("side", [8, 900])
def test_strides_are_those_of_to(device, way, side):
    assert_arrives(layouts(side), device, way)


def test_small_strided_tensors_are_packed(device):
    assert send_counting(layouts(8), device)[1].packed_tensors == len(layouts(8))


def test_every_dtype_is_bit_exact(device, way):
    noise = torch.randint(256, (MIB,), dtype=torch.uint8)
    batch = [
        (noise % 2 if dtype == torch.bool else noise)[:size].clone().view(dtype)
        for dtype in DTYPES
        for size in (48, MIB)
    ]
    assert_arrives(batch, device, way)


def test_lazy_signs_are_resolved(device, way):
    z = torch.randn(5, dtype=torch.complex64)
    batch = [z.conj(), torch.ones(2), z.conj().imag]
    # PyTorch's own hand-off from a worker defines what arrives there.
    source = next(iter(worker_loader([batch]))) if way == "worker" else batch
    for result, tensor in zip(send(batch, device, way), source, strict=True):
        assert torch.equal(raw_bytes(result), raw_bytes(tensor.to(device)))


@pytest.mark.filterwarnings("ignore")
def test_special_tensors_take_their_own_to(device, way):
    dense = torch.eye(3)
    batch = {
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "nested": torch.nested.nested_tensor([dense, dense[:1]]),
        "subclass": dense.as_subclass(Tagged),
        "parameter": torch.nn.Parameter(dense.clone()),
    }
    if way != "worker":  # A stock worker cannot send it.
        batch["quantized"] = torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8)
    for name, result in send(batch, device, way).items():
        expected = batch[name].to(device, copy=way != "start_copy")
        assert (type(result), result.layout) == (type(expected), expected.layout)
        assert result.device == device
        if result.is_nested:
            result = result[0]
        assert torch.equal(
            result.dequantize().cpu() if result.is_quantized else result.cpu().to_dense(), dense
        )


@pytest.mark.parametrize("size", [3, MIB])
@pytest.mark.parametrize("way", ["start_copy", "prefetcher"])
def test_gradients_reach_the_source(device, way, size):
    source = torch.ones(size, requires_grad=True)
    send([source], device, way)[0].sum().backward()
    assert_same(source.grad, torch.ones(size))


def test_the_callers_grad_mode_holds(device):
    with torch.no_grad():
        result, stats = send_counting(torch.ones(3, requires_grad=True), device)
    assert not result.requires_grad
    assert stats.packed_tensors == 1


@pytest.mark.parametrize("way", ["prefetcher", "worker"])
def test_one_tensor_in_two_places_gives_two_outputs(device, way):
    tensor = torch.zeros(4)
    first, second = send([tensor, tensor], device, way)
    first.add_(1)
    assert second.tolist() == tensor.tolist() == [0] * 4


def test_numpy_arrays_of_any_layout_convert_without_a_warning(device, way):
    base = np.arange(24.0).reshape(4, 6)
    frozen = base.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + base.tobytes(), offset=1)
    field = np.array([(1, 2.5), (3, 4.5)], dtype="u1,f8")["f1"]
    batch = [base[::-1, ::-2], np.asfortranarray(base), frozen, unaligned, field, np.array(7)]
    batch += [base.astype(">i4"), (base * 1j + 2).astype(">c8").T, np.arange(MIB)[::-1]]
    batch += [base.astype(code) for code in "?bBhHiIlLqQefdFD"]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        results = send(batch, device, way)
    for result, array in zip(results, batch, strict=True):
        assert result.device == device
        assert result.cpu().numpy().dtype == array.dtype.newbyteorder("=")
        np.testing.assert_array_equal(result.cpu().numpy(), array)


def test_other_leaves_come_back_as_the_same_objects(device):
    batch = [np.array(["a"]), np.array([None]), np.array(["2020"], "M8[Y]"), np.zeros(2, "i4,f4")]
    batch += [np.float32(1), np.ones(2, np.longdouble), np.ma.array([1]), "a", b"b", None, 1.5]
    batch += [torch.Size([1]), torch.nn.Linear(1, 1), {1}, range(3), torch.Tensor, object()]
    for way in ("start_copy", "prefetcher"):
        assert all(a is b for a, b in zip(send(batch, device, way), batch, strict=True))


def test_convert_numpy_can_be_turned_off(device, way):
    array, tensor = send([np.arange(3), torch.ones(1)], device, way, convert_numpy=False)
    assert_same(array, np.arange(3))
    assert tensor.device == device


def test_a_tensor_whose_storage_was_freed_is_refused(device):
    tensor = torch.ones(100)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r'batch\["a"\]: .*storage is too small'):
        start_copy({"a": tensor}, device)


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a torch that was built for CUDA")
def test_a_tensor_whose_storage_was_revoked_is_refused_with_torchs_reason(device):
    tensor = torch.ones(3)
    # What torch.compile's CUDA graphs do to the outputs of their previous run.
    torch._C._set_storage_access_error_msg(tensor, "overwritten by a later run")
    with pytest.raises(RuntimeError, match=r'batch\["a"\]: .*overwritten by a later run'):
        start_copy({"a": tensor}, device)


def test_a_tensor_past_4_gib_and_2_to_the_31_elements_is_right(device):
    row = torch.arange(251, dtype=torch.uint8).repeat(4099)
    rows = 2**32 // len(row) + 2
    source = row.expand(rows, -1)
    for batch in [source] + [source.contiguous()] * (device.type == "cuda"):
        result = send(batch, device, "prefetcher")
        assert result.nbytes > 2**32
        expected = row.to(device)
        assert all(torch.equal(line, expected) for line in result)
        del result
