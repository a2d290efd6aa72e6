"""The safetensors format: a length, a JSON header, and little-endian row-major arrays."""

import json
import sys
from collections.abc import Callable
from typing import IO, Any

import torch

from .outline import MappedFile, Outline
from .reading import (
    Array,
    Damaged,
    Input,
    Start,
    byte_count,
    require_inside_and_apart,
    start_reading,
)

_LENGTH_BYTES = 8
_LARGEST_HEADER = 100_000_000  # The format's own limit.
_MAX_RANK = 64
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def prepare(source: Input, device: torch.device, _weights_only: bool) -> Start:
    arrays = read_header(source)

    def start() -> Callable[[], Any]:
        if not source.suits_engine(device) or sys.byteorder != "little":
            return lambda: {name: _read_slowly(source, x, device) for name, x in arrays.items()}
        copy = start_reading(source, list(arrays.values()), device)
        return lambda: dict(zip(arrays, copy.get(), strict=True))

    return start


def view(mapped: MappedFile, _weights_only: bool) -> Outline | None:
    if sys.byteorder != "little":
        return None
    arrays = read_header(mapped.source)
    return Outline({name: mapped.tensor(array) for name, array in arrays.items()}, mapped)


def read_header(source: Input) -> dict[str, Array]:
    """The arrays in the order of their bytes."""
    length = int.from_bytes(source.read(0, _LENGTH_BYTES), "little")
    if length > _LARGEST_HEADER:
        raise Damaged(f"its safetensors header claims {length} bytes")
    try:
        header = json.loads(source.read(_LENGTH_BYTES, length))
    except (RecursionError, ValueError) as error:
        raise Damaged(f"its safetensors header is not JSON: {error}") from error
    header.pop("__metadata__", None)
    data_start = _LENGTH_BYTES + length
    arrays = {name: _array(name, entry, data_start) for name, entry in header.items()}
    ranges = [(array[0], byte_count(array), repr(name)) for name, array in arrays.items()]
    require_inside_and_apart(source, ranges)
    if data_start + sum(count for _, count, _ in ranges) != source.size:
        raise Damaged("its offsets lie: some of its bytes belong to no tensor")
    return dict(sorted(arrays.items(), key=lambda item: item[1][0]))


def _array(name: str, entry: Any, data_start: int) -> Array:
    if not isinstance(entry, dict):
        raise Damaged(f"the entry for {name!r} is not an object")
    code, shape, offsets = map(entry.get, ("dtype", "shape", "data_offsets"))
    if not isinstance(code, str) or code not in _DTYPES:
        raise Damaged(f"{name!r} has the unknown dtype {code!r}")
    if not isinstance(shape, list) or len(shape) > _MAX_RANK or not all(map(_is_size, shape)):
        raise Damaged(f"{name!r} has no valid shape")
    if not isinstance(offsets, list) or len(offsets) != 2 or not all(map(_is_size, offsets)):
        raise Damaged(f"{name!r} has no valid offsets")
    if code == "F4":  # The format counts 4-bit values, and torch counts pairs of them.
        if not shape or shape[-1] % 2:
            raise Damaged(f"{name!r} has an odd number of 4-bit values in a row")
        shape[-1] //= 2
    array = (data_start + offsets[0], _DTYPES[code], shape)
    if byte_count(array) != offsets[1] - offsets[0]:
        raise Damaged(f"its sizes lie: the shape of {name!r} does not fit its offsets")
    return array


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 62


def _read_slowly(source: Input, array: Array, device: torch.device) -> torch.Tensor:
    offset, dtype, shape = array
    if device.type == "meta":
        return torch.empty(list(shape), dtype=dtype, device=device)
    tensor = torch.empty(list(shape), dtype=dtype, device="cpu")
    if tensor.nbytes > 0:
        data = bytearray(source.read(offset, tensor.nbytes))
        tensor.view(-1).view(torch.uint8).copy_(torch.frombuffer(data, dtype=torch.uint8))
    if sys.byteorder == "big":
        tensor.untyped_storage().byteswap(dtype)
    return tensor.to(device)


def require_writable(name: Any, value: Any) -> None:
    if not isinstance(name, str) or name == "__metadata__":
        raise TypeError(f"safetensors cannot hold the key {name!r}")
    if not isinstance(value, torch.Tensor):
        kind = type(value).__name__
        raise TypeError(f"safetensors holds only tensors, and {name!r} is a {kind}. Use a .pt file")
    is_dense = value.layout == torch.strided and not (value.is_nested or value.is_meta)
    if not is_dense or value.dtype not in _CODES or sys.byteorder != "little":
        kind = f"{value.dtype}, {value.layout}, on {value.device}"
        raise TypeError(f"safetensors cannot hold {name!r} ({kind}). Use a .pt file")


def write(tensors: dict[str, torch.Tensor], file: IO[bytes]) -> None:
    """Writes row-major CPU tensors. The widest dtypes come first, which aligns them all."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in ordered:
        code, shape = _CODES[tensor.dtype], list(tensor.shape)
        shape = [*shape[:-1], 2 * (shape or [1])[-1]] if code == "F4" else shape
        header[name] = {
            "dtype": code,
            "shape": shape,
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for _, tensor in ordered:
        file.write(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
