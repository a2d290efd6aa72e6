"""Opens image files, and leaves those that the engine can decode undecoded."""

import contextlib
import functools
import io
import os
from typing import Any

from PIL import Image, JpegImagePlugin

from .._extension import _C
from . import checks, demand
from .lazy import CAN_BE_LAZY, LazyImage, Size, fits
from .replay import recording
from .steps import Blob, operation

_UNLIKE = "Pillow decoded files, because its decoder gives other pixels than ours."

# An image's `info`, by its file's metadata. Many files have the same, and reading it is slow.
_INFOS: dict[bytes, dict[Any, Any]] = {}
_MOST_INFOS, _MOST_METADATA_BYTES = 256, 4096


class _NamedBytes(io.BytesIO):
    """Pillow puts a file's repr into its message."""

    def __init__(self, data: bytes, name: str) -> None:
        super().__init__(data)
        self._name = name

    def __repr__(self) -> str:
        return self._name


def _decode(_image: None, blob: Blob) -> Image.Image:
    if blob.decoded is None:
        decoded = JpegImagePlugin.JpegImageFile(io.BytesIO(_C.restore_jpeg(blob.data)))
        decoded.load()
        blob.decoded = decoded
    return blob.decoded.convert("RGB")  # type: ignore[no-any-return]


_JPEG = operation("jpeg", _decode)


def open_file(f: Any) -> Image.Image:
    data, name = _read(f)
    try:
        if demand.defers() and (lazy := _undecoded(data, name)) is not None:
            return lazy
        with recording(False):
            return Image.open(_NamedBytes(data, name)).convert("RGB")
    except Exception as error:
        if len(error.args) == 1 and name not in str(error):
            error.args = (f"{error} in {name}",)
        raise


def _read(f: Any) -> tuple[bytes, str]:
    if isinstance(f, (str, os.PathLike)):
        with open(f, "rb", buffering=0) as file:  # noqa: PTH123
            return file.readall(), repr(os.fsdecode(f))
    if isinstance(f, (bytes, bytearray, memoryview)):
        return bytes(f), f"<{len(f)} bytes>"
    if not hasattr(f, "read"):
        raise TypeError(f"f must be a path, bytes or a binary file, got {type(f).__name__}")
    with contextlib.suppress(AttributeError, io.UnsupportedOperation):
        f.seek(0)  # Pillow does this too.
    if not isinstance(data := f.read(), (bytes, bytearray)):
        raise TypeError(f"{f!r} must be opened in binary mode")
    return bytes(data), repr(getattr(f, "name", f))


def _undecoded(data: bytes, name: str) -> LazyImage | None:
    prepared = _C.prepare_jpeg(data)
    if isinstance(prepared, str):
        demand.note(f"Pillow decoded files that {prepared}.")
        return None
    blob, size, metadata = prepared
    if not fits(*size):
        return None
    info = _INFOS.get(metadata)
    if info is None and _decoders_agree():
        info = _read_info(data, name, size, metadata)
    if info is None:
        demand.note(_UNLIKE)
        return None
    return LazyImage(((_JPEG, Blob(blob), ()),), size, info.copy())


def _read_info(data: bytes, name: str, size: Size, metadata: bytes) -> dict[Any, Any] | None:
    """Has Pillow read the header. The result is None if it would not decode the file as we do."""
    opened = Image.open(_NamedBytes(data, name))
    is_stock = type(opened).__module__ in ("PIL.JpegImagePlugin", "PIL.MpoImagePlugin")
    if not is_stock or opened.size != size:
        return None
    is_immutable = not any(isinstance(x, (dict, list)) for x in opened.info.values())
    if is_immutable and len(metadata) <= _MOST_METADATA_BYTES:
        if len(_INFOS) >= _MOST_INFOS:
            _INFOS.clear()
        _INFOS[metadata] = opened.info
    return opened.info


@functools.cache
def _decoders_agree() -> bool:
    """Tries each sampling, also at a width at which libjpeg does not smooth the chroma."""
    with recording(False), contextlib.suppress(Exception):
        files = [_saved(checks.noise((21, 13)).convert("L"), 0)]
        files += [_saved(checks.noise(x), n) for x in ((3, 9), (27, 27)) for n in (0, 1, 2)]
        # Pillow cannot write 4:4:0. A square file in 4:2:2 has as many units, and is relabelled.
        files.append(files[-2].replace(b"\x03\x01\x21\x00", b"\x03\x01\x12\x00", 1))
        return CAN_BE_LAZY and all(map(_decodes_alike, files))
    return False


def _saved(image: Image.Image, subsampling: int) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=90, subsampling=subsampling)
    return file.getvalue()


def _decodes_alike(data: bytes) -> bool:
    plain, prepared = Image.open(io.BytesIO(data)).convert("RGB"), _C.prepare_jpeg(data)
    if isinstance(prepared, str):
        return False
    return checks.agree(LazyImage(((_JPEG, Blob(prepared[0]), ()),), plain.size, plain.info), plain)
