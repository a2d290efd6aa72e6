"""The zip archives of `torch.save`.

The engine reads every storage while PyTorch's own unpickler builds the tensors over them.
"""

import contextlib
import os
import pickle
import pickletools
import re
import struct
import sys
import zipfile
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch.utils.serialization import config

from .. import _compat
from .._devices import CPU
from .._extension import _C
from . import slow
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

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_BEST_DEFLATE_RATIO = 1032
# PyTorch's reader alone needs these records, and finding them would hold up a small file's copy.
_LEFT_TO_TORCH = (".", "version")
# These calls read no tensor, and are all that the state of a usual training run needs.
_BLIND_CALLS = {
    *(f"collections {name}" for name in ("OrderedDict", "Counter", "defaultdict")),
    *(f"__builtin__ {name}" for name in ("set", "dict", "list")),
    *("argparse Namespace", "pathlib PosixPath", "torch Size", "torch device"),
    *_compat.checkpoints.BLIND_CALLS,
}
_TYPE_MODULES = ("torch", "torch.storage")
_PROTOCOL_2 = pickle.PROTO + b"\x02"
_GLOBAL = re.compile(rb"c([\w.\x80-\xff]+)\n([\w.\x80-\xff]+)\n")
_OTHER_GLOBALS = ("STACK_GLOBAL", "INST", "EXT1", "EXT2", "EXT4")

_Unpickle = Callable[[torch.device, "_Storages"], Any]


class _Record(NamedTuple):
    offset: int
    size: int
    compressed: bool


class _Storages:
    """Takes the place of the mapped file that `torch.load(mmap=True)` slices storages out of."""

    def __init__(self, arrays: list[Array], tensors: list[torch.Tensor]) -> None:
        self._tensors = {array[0]: x for array, x in zip(arrays, tensors, strict=True)}

    def __getitem__(self, place: slice) -> torch.UntypedStorage:
        tensor = self._tensors.get(place.start)
        if tensor is None or tensor.nbytes != place.stop - place.start:
            raise Damaged("its sizes lie: a storage does not fit its record")
        # Empty storages are not shared, as each may be given another dtype.
        return (tensor if tensor.nbytes else torch.empty_like(tensor)).untyped_storage()


def prepare(source: Input, device: torch.device, weights_only: bool) -> Start:
    records = _read_directory(source)
    unpickle = _unpickler(source, records, weights_only) if source.suits_engine(device) else None

    def start() -> Callable[[], Any]:
        if unpickle is not None:
            with _unless_refused(weights_only):
                return _load_directly(source, records, device, weights_only, unpickle)
        # Torch 2.9 reads past the end of a record that is too short for its storage.
        most_bytes = sum(map(byte_count, _storages_in(records)))
        return partial(slow.load, source, device, weights_only, most_bytes)

    return start


def view(mapped: MappedFile, weights_only: bool) -> Outline | None:
    source = mapped.source
    records = _read_directory(source)
    unpickle = _unpickler(source, records, weights_only)
    if unpickle is not None and not _may_read_values(source, records, weights_only):
        arrays = _storages_in(records)
        with _unless_refused(weights_only):
            storages = _Storages(arrays, list(map(mapped.tensor, arrays)))
            return Outline(unpickle(CPU, storages), mapped)
    return None


def _is_restricted(weights_only: bool) -> bool:
    """Whether to unpickle with the restricted unpickler.

    Where the environment decides, a file that this refuses is left to `torch.load`. That function
    takes None for its default, and not for False.
    """
    is_asked = weights_only is None or bool(weights_only)
    return is_asked or "TORCH_FORCE_WEIGHTS_ONLY_LOAD" in os.environ


def _unless_refused(weights_only: bool) -> contextlib.suppress:
    """Suppresses a refusal, so that `torch.load` runs and explains how to allow the file."""
    return contextlib.suppress(*[pickle.UnpicklingError] * _is_restricted(weights_only))


def _unpickler(source: Input, records: dict[str, _Record], weights_only: bool) -> _Unpickle | None:
    unpickle = _compat.checkpoints.archive_loader()
    if unpickle is None or config.load.calculate_storage_offsets or not _is_plain(source, records):
        return None
    is_restricted = _is_restricted(weights_only)
    return lambda device, storages: unpickle(source.rewound(), device, is_restricted, storages)


def _read_directory(source: Input) -> dict[str, _Record]:
    """The records that we look at, by their names inside the archive's one folder."""
    try:
        entries = zipfile.ZipFile(source.rewound()).infolist()
    except (zipfile.BadZipFile, NotImplementedError, OSError, OverflowError, ValueError) as error:
        raise Damaged(f"it is truncated, or its zip directory is damaged ({error})") from error
    records, ranges = {}, []
    for entry in entries:
        compressed = entry.compress_type != zipfile.ZIP_STORED
        if entry.file_size > entry.compress_size * (_BEST_DEFLATE_RATIO if compressed else 1):
            raise Damaged(f"its sizes lie: {entry.filename} claims {entry.file_size} bytes")
        name = entry.filename.partition("/")[2]
        offset = header = entry.header_offset
        if compressed or not name.startswith(_LEFT_TO_TORCH):
            magic, *lengths = _LOCAL_HEADER.unpack(source.read(header, _LOCAL_HEADER.size))
            if magic != b"PK\x03\x04":
                raise Damaged(f"its offsets lie: {entry.filename} is not where its directory says")
            offset += _LOCAL_HEADER.size + sum(lengths)
            records[name] = _Record(offset, entry.file_size, compressed)
        ranges.append((header, offset - header + entry.compress_size, entry.filename))
    require_inside_and_apart(source, ranges)
    if "data.pkl" not in records:
        raise Damaged("it is a zip archive, but not one of torch.save")
    return records


def _is_plain(source: Input, records: dict[str, _Record]) -> bool:
    """Whether the storages lie in the file as they will in memory, and it is no TorchScript."""
    if "constants.pkl" in records or any(record.compressed for record in records.values()):
        return False
    if order := records.get("byteorder"):
        return source.read(order.offset, min(order.size, 8)) == sys.byteorder.encode()
    return sys.byteorder == "little" and torch.serialization.get_default_load_endianness() is None


def _storages_in(records: dict[str, _Record]) -> list[Array]:
    """The archive's storages. PyTorch finds a record whatever the case of its name."""
    storages = [record for name, record in records.items() if name.lower().startswith("data/")]
    return [(record.offset, torch.uint8, [record.size]) for record in storages]


def _load_directly(
    source: Input,
    records: dict[str, _Record],
    device: torch.device,
    weights_only: bool,
    unpickle: _Unpickle,
) -> Callable[[], Any]:
    arrays = _storages_in(records)
    copy = start_reading(source, arrays, device)
    tensors = copy.peek()
    for tensor in tensors:
        # A shape that is too large for its storage would otherwise make the storage grow.
        _C.set_resizable(tensor, False)
    if _may_read_values(source, records, weights_only):
        copy.get()
    result = unpickle(device, _Storages(arrays, tensors))

    def finish() -> Any:
        copy.get()
        for tensor in tensors:
            _C.set_resizable(tensor, True)
        return result

    return finish


@lru_cache(maxsize=256)
def _is_blind(call: str) -> bool:
    module, _, name = call.partition(" ")
    is_type = name.endswith("Storage") or isinstance(vars(torch).get(name), torch.dtype)
    return call in _BLIND_CALLS or (is_type and module in _TYPE_MODULES)


def _may_read_values(source: Input, records: dict[str, _Record], weights_only: bool) -> bool:
    """Whether unpickling may read values, as a sparse tensor or a user's class can."""
    program = source.read(records["data.pkl"].offset, records["data.pkl"].size)
    # A restricted pickle of protocol 2 names a global in one way only, and a search is far quicker
    # than parsing.
    if _is_restricted(weights_only) and program.startswith(_PROTOCOL_2):
        calls = (b" ".join(parts).decode("latin-1") for parts in _GLOBAL.findall(program))
        if all(map(_is_blind, calls)):
            return False
    try:
        for opcode, argument, _ in pickletools.genops(program):
            if opcode.name in _OTHER_GLOBALS:
                return True
            if opcode.name == "GLOBAL" and not _is_blind(str(argument)):
                return True
    except ValueError as error:
        raise Damaged(f"its pickle is damaged ({error})") from error
    return False
