"""Tells a file's format by its content, and hands the file to that format's module."""

from functools import partial
from typing import Any

import torch

from .._devices import CPU
from . import safetensors, slow, torch_zip
from .outline import MappedFile, Outline
from .reading import Damaged, Input, NamingErrors, Start

_ZIP_MAGIC = b"PK\x03\x04"
# The legacy format opens with this number, pickled.
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little"), b"119547037146038801333356"
# The format before that one is a tar archive. Torchvision's first weights are still served in it.
_TAR_MAGIC, _TAR_MAGIC_OFFSET = b"ustar", 257


def _format_of(source: Input) -> Any:
    """The module that reads this file's format."""
    head = source.read(0, min(source.size, 32))
    if not head:
        raise Damaged("it is empty")
    if head.startswith(_ZIP_MAGIC):
        return torch_zip
    if any(magic in head for magic in _LEGACY_MAGIC):
        return slow
    if head[8:].lstrip().startswith(b"{"):
        return safetensors
    if source.read(0, min(source.size, 512)).startswith(_TAR_MAGIC, _TAR_MAGIC_OFFSET):
        if not source.direct:
            raise Damaged("it is a tar archive, which can only be loaded by its path")
        return slow
    if head.startswith(b"version https://git-lfs"):
        raise Damaged("it is a pointer of Git LFS, and not the file itself: run git lfs pull")
    raise Damaged("it is neither a file of torch.save nor a safetensors file")


def _guarded(source: Input, weights_only: bool) -> bool:
    """The `weights_only` to use. A pickle may hide behind the trusted name `.safetensors`."""
    return source.name.endswith(".safetensors") or weights_only


def prepare(source: Input, device: torch.device, weights_only: bool) -> Start:
    """Checks the file's header, and reads no tensor yet."""
    with NamingErrors(source):
        start = _format_of(source).prepare(source, device, _guarded(source, weights_only))
    named = NamingErrors(source).call
    return lambda: partial(named, named(start))


def view(source: Input, weights_only: bool) -> Outline | None:
    """The file's outline, or None where it cannot be known without reading the tensors."""
    with NamingErrors(source):
        module = _format_of(source)
        mapped = MappedFile.of(source) if module is not slow else None
        return None if mapped is None else module.view(mapped, _guarded(source, weights_only))


def outline(source: Input, weights_only: bool) -> Outline:
    return view(source, weights_only) or Outline(prepare(source, CPU, weights_only)()())
