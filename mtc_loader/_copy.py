"""One asynchronous copy of a nested structure."""

import functools
import threading
from collections.abc import Callable
from typing import Any, Generic, overload

import numpy as np
import torch
from typing_extensions import TypeVar, Unpack

from ._devices import DeviceLike, cuda_is_usable, resolve_device
from ._extension import _C
from ._options import Options, Settings, cast_keys, casts, check, flag, key_set, takes
from ._padding import Pad

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True, default=Any)


class AsyncCopyHandle(Generic[T_co]):
    """A copy under way, from `start_copy`. Dropping it unread is safe.

    Example:
        handle = start_copy({"ids": torch.arange(4)}, "cuda")
        if not handle.ready():
            print("There is time for other work.")
        ids = handle.get()["ids"]
    """

    __slots__ = ("__weakref__", "_copy", "_lock")

    def __init__(self, copy: _C.Copy) -> None:
        self._copy = copy
        self._lock = threading.Lock()

    def ready(self) -> bool:
        """Whether the copy is complete. Never blocks, and raises a failed copy's error."""
        return self._copy.ready()

    def get(self) -> T_co:
        """Waits for the copy and returns the structure, ready for use on the current stream.

        From then on the inputs may be changed. Every call returns the same object.

        Raises:
            torch.OutOfMemoryError: The GPU is full. The message names the tensor's place.
            RuntimeError: The copy has failed, an input was written while the copy read it, or the
                copy was started before a fork.
        """
        with self._lock:
            result: T_co = self._copy.get()
        return result


@functools.lru_cache(maxsize=256, typed=True)
def _spec(device: torch.device, /, **options: Any) -> _C.Spec:
    settings = check(Options, options, "start_copy")
    return _C.Spec(device, False, settings, unmatched_keys=cast_keys(settings))


def moved_part(part: Any, device: torch.device, **options: Any) -> Any:
    """Moves one part of a structure, in which a key of `dtype` need not match anything."""
    spec = _C.Spec(device, False, check(Options, options))
    return _C.copy_batch(part, spec, True, False, cuda_is_usable(device)).get()


def last_steps(device: torch.device, settings: Settings) -> Callable[[Any], Any] | None:
    """The function that applies `transform` and `out` to a moved batch, or None without them."""
    transform, out = settings["transform"], settings["out"]
    if transform is None and out is None:
        return None
    return functools.partial(_C.apply_last_steps, transform, out, device, settings["exclude"])


@overload
def start_copy(
    data: Pad | np.ndarray[Any, Any],
    device: DeviceLike = None,
    *,
    use_background_thread: bool = True,
    out: Any = None,
    **options: Unpack[Options],
) -> AsyncCopyHandle[Any]: ...
@overload
def start_copy(
    data: T,
    device: DeviceLike = None,
    *,
    use_background_thread: bool = True,
    out: Any = None,
    **options: Unpack[Options],
) -> AsyncCopyHandle[T]: ...
@takes(Options)
def start_copy(
    data: Any,
    device: DeviceLike = None,
    *,
    use_background_thread: bool = True,
    out: Any = None,
    **options: Unpack[Options],
) -> AsyncCopyHandle[Any]:
    """Starts moving every tensor in `data` to `device`. Each comes out as `.to(device)` gives it.

    Until `get()` has returned or `ready()` is true, do not write to the inputs, resize them or
    move them to shared memory. A GPU tensor on its way to the CPU is the exception: it arrives with
    its values at the call, whatever the current stream does to it afterwards.

    Args:
        data: A tensor, a NumPy array, or any nesting of containers around them.
        device: The target. None is the current CUDA device, or the CPU where there is none.
        use_background_thread: Leave long work to other threads. If false, every copy has been
            queued when this returns.
        out: Tensors on the device, in the structure of `data`. The leaves are written into them,
            as by `copy_` at this point of the current stream, and they are the result's leaves.

    Raises:
        TypeError: An option has the wrong type, or a container cannot be rebuilt.
        ValueError: The device or an option is not valid, `data` is past a limit, or `out` does not
            fit it. The message names the place in `data`.
        RuntimeError: The device is not available, or a CUDA graph is being captured.

    Example:
        handle = start_copy(targets, "cuda")
        output = model(images)  # The copy runs meanwhile.
        loss = criterion(output, handle.get())
    """
    target = resolve_device(device)
    if "exclude" in options:
        options["exclude"] = key_set("exclude", options["exclude"])  # `_spec` needs a hashable.
    if "dtype" in options:
        options["dtype"] = casts("dtype", options["dtype"])  # type: ignore[typeddict-item]
    if out is not None:
        options["independent_outputs"] = False  # Only the tensors of `out` reach the caller.
    background = flag("use_background_thread", use_background_thread)
    spec = _spec(target, **options)  # type: ignore[arg-type]
    copy = _C.copy_batch(data, spec, background, False, cuda_is_usable(target))
    if out is not None:
        copy.write_to(out)
    elif not background:
        copy.send()
    return AsyncCopyHandle(copy)
