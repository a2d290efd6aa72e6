"""Opens image files, and leaves those that the engine can decode undecoded."""

import contextlib
import functools
import io
import os
from typing import Any

from PIL import Image, JpegImagePlugin

from .._extension import _C
from . import checks, demand
from .lazy import CAN_BE_LAZY, LazyImage, fits
from .replay import recording
from .steps import Blob, operation

_UNLIKE = "Pillow decoded files, because its decoder gives other pixels than ours."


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
        opened = Image.open(_NamedBytes(data, name))
        lazy = _undecoded(opened, data) if demand.defers() else None
        if lazy is not None:
            return lazy
        with recording(False):
            return opened.convert("RGB")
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


def _undecoded(opened: Image.Image, data: bytes) -> LazyImage | None:
    prepared = _C.prepare_jpeg(data)
    if isinstance(prepared, str):
        demand.note(f"Pillow decoded files that {prepared}.")
        return None
    is_stock = type(opened).__module__ in ("PIL.JpegImagePlugin", "PIL.MpoImagePlugin")
    if not (is_stock and opened.size == prepared[1:] and _decoders_agree()):
        demand.note(_UNLIKE)
        return None
    steps = ((_JPEG, Blob(prepared[0]), ()),)
    return LazyImage(steps, opened.size, opened.info.copy()) if fits(opened.size) else None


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
