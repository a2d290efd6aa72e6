"""Writes the zip archive that `torch.load` reads.

`torch.save` cannot serve, since it pickles while it writes, and the state may have changed by then.
"""

import struct
import sys
import zipfile
from collections.abc import Sequence
from typing import IO

import torch

# `torch.load(mmap=True)` uses each record where it lies.
_ALIGNMENT = 64
# A record's header without its name: the fixed part, the padding's own header, and 64-bit sizes.
_HEADER_BYTES = 30 + 4 + 20
# A checksum and a write of so many bytes share the CPU's cache.
_PIECE_BYTES = 4 << 20


def write(pickled: bytes, storages: Sequence[torch.Tensor], file: IO[bytes]) -> None:
    """`storages` has the bytes of each storage that the pickle names by its number."""
    records = {"data.pkl": memoryview(pickled), "byteorder": memoryview(sys.byteorder.encode())}
    records |= {f"data/{number}": x.numpy().data for number, x in enumerate(storages)}
    records["version"] = memoryview(b"3\n")
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in records.items():
            entry = zipfile.ZipInfo(f"archive/{name}")
            padding = -(file.tell() + _HEADER_BYTES + len(entry.filename)) % _ALIGNMENT
            entry.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=True) as record:
                for start in range(0, len(data), _PIECE_BYTES):
                    record.write(data[start : start + _PIECE_BYTES])
