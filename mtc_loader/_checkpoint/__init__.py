"""Loads checkpoints straight to a device or into a model, and saves them in the background."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from .._devices import DeviceLike, resolve_device
from .._options import casts
from . import formats, into, shards
from .casting import cast
from .filling import fill_or_copy
from .reading import AS_TORCH_DOES, expect_reads
from .saving import SaveHandle, save
from .shards import Checkpoint, Shards

__all__ = ["SaveHandle", "load", "load_into", "save"]

_FILES_AT_ONCE = 2


def load(
    f: Checkpoint,
    device: DeviceLike = None,
    *,
    weights_only: bool = AS_TORCH_DOES,
    dtype: torch.dtype | Mapping[Any, torch.dtype] | None = None,
) -> Any:
    """Returns what `torch.load(f, map_location=device)` returns, read in parallel.

    Args:
        f: A file of `torch.save` or a `.safetensors` file, as a path or a binary file object. It
            can also be a model's folder, its `*.index.json` or a list of files, whose dicts are
            merged.
        device: The target. None is the current CUDA device, or the CPU where there is none.
        weights_only: As for `torch.load`. False lets the file run any code.
        dtype: One dtype for the floating-point tensors, or a mapping, as for `start_copy`.

    Raises:
        FileNotFoundError: A file is missing.
        ValueError: A file is damaged or of no known format, a key is in two files, or a folder
            holds several checkpoints.
        pickle.UnpicklingError: `weights_only` has refused a file.

    Example:
        state = load("model.pt", "cuda", dtype=torch.bfloat16)
    """
    target = resolve_device(device)
    casts("dtype", dtype)
    with ExitStack() as stack:
        files = shards.open_all(f, stack)
        expect_reads(files.sources, target)
        if dtype is None:
            return files.merge(_read_all(files, target, weights_only))
        return files.merge(_read_and_cast(files, target, weights_only, dtype))


def load_into(
    target: torch.nn.Module | Mapping[str, torch.Tensor],
    f: Checkpoint,
    *,
    strict: bool = True,
    weights_only: bool = AS_TORCH_DOES,
    device: DeviceLike = None,
    rename: Callable[[str], str | None] | None = None,
) -> Any:
    """Does what `target.load_state_dict(load(f, "cpu"))` does, with no second copy of the weights.

    It returns the `missing_keys` and the `unexpected_keys`. A tied weight needs only one of its
    names in the file. Of a training checkpoint, it takes the entry `"state_dict"` or `"model"`.
    A rank reads only its own part of a DTensor. Models of Transformers and PEFT are loaded by those
    libraries' rules, and a compiled, DDP or checkpointed model takes the plain model's file.

    Args:
        target: A module, or a mapping from names to the tensors to fill.
        f: As for `load`.
        strict: Whether a missing or an unexpected key is an error.
        weights_only: As for `torch.load`. False lets the file run any code.
        device: Where to make a module's tensors that are on the meta device.
        rename: Gives the target's key for each key of the file, or None to skip it.

    Raises:
        RuntimeError: The keys or the shapes do not fit, or a tensor would stay without values. The
            target is then unchanged, as it is after any error about a file's header or size.
        TypeError: The target is neither a module nor a mapping of tensors.

    Example:
        missing, unexpected = load_into(model, "model.pt", strict=False)
    """
    into.require_target(target)
    if rename is not None and not callable(rename):
        raise TypeError(f"rename must be callable, got {rename!r}")
    made_on = None if device is None else resolve_device(device)
    if made_on is not None and made_on.type == "meta":
        raise ValueError("device must be one that holds values, and not the meta device")
    with ExitStack() as stack:
        files = shards.open_all(f, stack)
        expect_reads(files.sources, made_on or into.likely_device(target))
        outlines = [formats.outline(source, weights_only) for source in files.sources]
        return into.write(target, files, outlines, strict, made_on, rename)


def _read_all(files: Shards, device: torch.device, weights_only: bool) -> list[Any]:
    """Reads the files. Each starts before the previous one ends, so the bus never pauses."""
    starts = [formats.prepare(source, device, weights_only) for source in files.sources]
    results: list[Any] = []
    reading: deque[Callable[[], Any]] = deque()
    for start in starts:
        if len(reading) == _FILES_AT_ONCE:
            results.append(reading.popleft()())
        reading.append(start())
    return results + [finish() for finish in reading]


def _read_and_cast(
    files: Shards, device: torch.device, weights_only: bool, dtype: Any
) -> list[Any]:
    """A dict of tensors is cast piece by piece. Anything else is read whole, and cast then."""
    outlines = [formats.view(source, weights_only) for source in files.sources]
    results, pairs = [], []
    for source, outline in zip(files.sources, outlines, strict=True):
        if outline is None or not outline.is_flat:
            content = formats.prepare(source, device, weights_only)()()
            results.append(cast(content, device, dtype))
            continue
        state = cast(outline.content, torch.device("meta"), dtype)
        made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        for key, saved in outline.content.items():
            if id(blank := state[key]) not in made:
                made[id(blank)] = blank, torch.empty_like(blank, device=device)
                pairs.append((made[id(blank)][1], saved, outline.find(saved)))
            state[key] = made[id(blank)][1]
        results.append(state)
    fill_or_copy(pairs)
    return results
