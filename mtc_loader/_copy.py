"""One asynchronous copy of a nested structure."""

import threading
from collections.abc import Hashable, Iterable
from typing import Any

from ._extension import _C
from ._options import (
    DEFAULT_CHUNK_BYTES,
    DeviceLike,
    cuda_is_usable,
    key_set,
    make_spec,
    resolve_device,
)


class AsyncCopyHandle:
    """A copy under way, from `start_copy`. Dropping it unread is safe."""

    __slots__ = ("__weakref__", "_copy", "_lock")

    def __init__(self, copy: _C.Copy) -> None:
        self._copy = copy
        self._lock = threading.Lock()

    def ready(self) -> bool:
        """Whether the copy is complete. Never blocks, and raises a failed copy's error."""
        return self._copy.ready()

    def get(self) -> Any:
        """Waits for the copy and returns the structure, ready for use on the current stream.

        From then on the inputs may be changed. Every call returns the same object.
        """
        with self._lock:
            return self._copy.get()


def start_copy(
    data: Any,
    device: DeviceLike = None,
    *,
    use_pinned_staging: bool = True,
    pack_cpu_tensors: bool = True,
    min_packed_alignment_bytes: int = 16,
    max_packed_chunk_bytes: int = DEFAULT_CHUNK_BYTES,
    independent_outputs: bool = False,
    contiguous: bool = False,
    exclude: Iterable[Hashable] = (),
    convert_numpy: bool = True,
    use_background_thread: bool = True,
) -> AsyncCopyHandle:
    """Starts moving every tensor in `data` to `device`. Each comes out as `.to(device)` gives it.

    Until `get()` has returned or `ready()` is true, do not write to the inputs, resize them or
    move them to shared memory.

    Args:
        data: A tensor, a NumPy array, or any nesting of containers around them.
        device: The target. None is the current CUDA device, or the CPU where there is none.
        use_pinned_staging: Stage through page-locked memory, and pin GPU-to-CPU results.
        pack_cpu_tensors: Pack tensors of up to 256 KiB into shared buffers.
        min_packed_alignment_bytes: A packed output's offset in its storage is a multiple of this,
            rounded up to a multiple of its element size.
        max_packed_chunk_bytes: The most that one packed buffer holds.
        independent_outputs: Give every output an allocation of its own.
        contiguous: Make outputs row-major, in place of the strides that `.to()` gives.
        exclude: Dict keys and field names, at any depth, whose values are left as they are.
        convert_numpy: Turn numeric NumPy arrays into tensors.
        use_background_thread: Leave long work to other threads. If false, every copy has been
            queued when this returns.
    """
    target = resolve_device(device)
    spec = make_spec(
        target,
        False,
        use_pinned_staging,
        pack_cpu_tensors,
        min_packed_alignment_bytes,
        max_packed_chunk_bytes,
        independent_outputs,
        contiguous,
        key_set(exclude),
        convert_numpy,
    )
    copy = _C.copy_batch(data, spec, bool(use_background_thread), False, cuda_is_usable(target))
    if not use_background_thread:
        copy.send()
    return AsyncCopyHandle(copy)
