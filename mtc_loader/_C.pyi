from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch

cuda_version: int
tbb_version: str

class Spec:
    def __init__(
        self,
        device: torch.device,
        always_copy: bool,
        options: dict[str, Any],
        /,
        pins: bool = ...,
        classify: Callable[[type, bool], Any] | None = ...,
        unmatched_keys: set[Any] | None = ...,
    ) -> None: ...

class Treatment:
    UNTOUCHED: ClassVar[Treatment]
    NUMPY: ClassVar[Treatment]
    OWN_TO: ClassVar[Treatment]
    IMAGES: ClassVar[Treatment]
    PAD: ClassVar[Treatment]

class RecordKind:
    NAMED_TUPLE: ClassVar[RecordKind]
    DATACLASS: ClassVar[RecordKind]
    ORDERED_DICT: ClassVar[RecordKind]

class Record:
    def __init__(
        self, kind: RecordKind, names: tuple[str, ...], opener: Callable[[Any], Any], /
    ) -> None: ...

class Rows:
    @staticmethod
    def of(tables: tuple[Any, ...], rows: list[Any] | memoryview, /) -> list[Rows] | None: ...
    @staticmethod
    def among(chosen: list[Any], rows: list[Any] | memoryview, /) -> bytes | None: ...

class ReceivedMemory:
    def __init__(self, data: bytes, /) -> None: ...
    def view(
        self, dtype: torch.dtype, offset: int, sizes: Sequence[int], strides: Sequence[int], /
    ) -> torch.Tensor: ...

class Copy:
    def send(self) -> None: ...
    def ready(self) -> bool: ...
    def get(self) -> Any: ...
    def peek(self) -> Any: ...
    def write_to(self, out: Any, /) -> None: ...
    def take(self) -> Any: ...

class Slot:
    def ticket(self) -> tuple[int, int]: ...
    def hand_over(self, group: int, worker: int, /) -> None: ...
    def pin(self, spec: Spec, /) -> None: ...

class Packet:
    def __init__(self, channel: Any, slot: Slot, objects: list[Any], pin: bool, /) -> None: ...
    channel: Any
    slot: Slot
    objects: list[Any]
    pin: bool

class SlotFile:
    wants_images: bool
    def __init__(self, fd: int, /) -> None: ...
    @staticmethod
    def create() -> int: ...
    def trim(self) -> None: ...
    def slot_bytes(self) -> int: ...
    def pinned_bytes(self) -> int: ...
    def pack(
        self, batch: Any, spec: Spec, holes: list[torch.Tensor], even_empty: bool, /
    ) -> tuple[Slot | None, list[Any], list[memoryview | None]]: ...
    def redeem(self, slot: int, owner: int, /) -> Slot: ...

class ContiguityCheck:
    def __init__(
        self,
        memory_format: torch.memory_format,
        skipped_positions: list[bool],
        skips_other_positions: bool,
        skipped_keywords: dict[str, bool],
        skips_other_keywords: bool,
        opaque_types: set[type],
        /,
    ) -> None: ...
    def passes(self, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> bool: ...

class Rendering:
    def left_to_pillow(self, first_item: int, items: int, /) -> list[int]: ...
    def blob(self, index: int, /) -> bytes: ...

image_operations: list[str]

def prepare_jpeg(file: bytes, /) -> tuple[bytes, tuple[int, int], bytes] | str: ...
def restore_jpeg(prepared: bytes, /) -> bytes: ...
def render_on_host(
    program: list[float], blobs: list[bytes], into: torch.Tensor, /
) -> list[int]: ...

class Totals:
    """Has every field of PrefetchStats that is a sum over batches."""

    def add_wait(self, seconds: float, is_start_or_end: bool, /) -> None: ...
    @property
    def batches(self) -> int: ...
    @property
    def redone_images(self) -> int: ...
    @property
    def wait_seconds(self) -> float: ...
    @property
    def own_to_types(self) -> set[str]: ...

class Wakeup:
    def wait(self) -> None: ...

class BatchQueue(Iterator[Any]):
    def __init__(
        self,
        totals: Totals,
        last_steps: Callable[[Any], Any] | None,
        transforms: bool,
        advance: Callable[[], None] | None,
        record_state: Callable[[int], None] | None,
        /,
    ) -> None:
        """Without `advance`, the queue reads on demand for ever.

        Args:
            totals: What counts the deliveries.
            last_steps: Is applied to each batch as it is delivered.
            transforms: Whether that runs the user's code, and so cannot be repeated.
            advance: Is called by `next()` while the queue is paused, which it is at first, and when
                the iterator has ended and all is delivered.
            record_state: Is called after each read, with the number of reads so far.
        """

    def attach(
        self,
        iterator: Iterator[Any],
        spec: Spec,
        /,
        *,
        asker: object,
        pin_objects: Callable[[Any], Any] | None,
        pin_slot: Callable[[Packet], bool],
        uses_cuda: Callable[[], bool],
        from_workers: bool,
        stages_at_once: bool,
        uploads: int,
        workers: int,
        in_order: bool,
    ) -> None:
        """Pulls from this iterator from now on.

        Args:
            iterator: It gives batches, and packets if it is `from_workers`.
            spec: How they are copied.
            asker: What `asker()` returns inside the iterator's `next()`.
            pin_objects: Is applied to each batch before its copy.
            pin_slot: Is called for a packet whose slot is not pinned, and says whether it now is.
            uses_cuda: For a target that is no GPU: whether the process has initialised CUDA.
            from_workers: Whether the batches lie in memory that the program does not write to.
            stages_at_once: Whether a pull waits until the batch is in our own memory.
            uploads: How many finished slots are uploaded ahead.
            workers: The loader's `num_workers`.
            in_order: The loader's option of that name.
        """

    def __next__(self) -> Any: ...
    def may_pull(self) -> bool: ...
    def pull(self, note: Callable[[BaseException], None], /) -> None: ...
    def fail(self, error: BaseException, /) -> None: ...
    def read_ahead(self, lead: int, limit: float, on_thread: bool, /) -> None: ...
    def pause(self) -> None: ...
    def drop(self) -> None: ...
    def close(self) -> None: ...
    def stop_uploads(self) -> None: ...
    def forget_last_delivery(self) -> None: ...
    @property
    def is_read_by_thread(self) -> bool: ...
    @property
    def has_ended(self) -> bool: ...
    @property
    def is_in_source(self) -> bool: ...
    @property
    def is_starved(self) -> bool: ...
    @property
    def undelivered(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def waiting_uploads(self) -> int: ...
    @property
    def delivered(self) -> int: ...
    @property
    def readers_wakeup(self) -> Wakeup: ...
    @property
    def inherited(self) -> bool: ...

class TorchThreadState:
    def run(self, function: Callable[[], None], /) -> None: ...

def set_hooks(
    *,
    classify: Callable[[type, bool], Treatment | Record | Callable[[Any], Any]],
    move: Callable[[Any, torch.device, bool, bool, bool, bool], Any],
    use_on_current_stream: Callable[[Any, bool, bool], None],
    blame: Callable[[list[Any], BaseException], BaseException],
    field: Callable[[str], str],
    pin: Callable[[Any, bool], Any],
    late_cast: Callable[[torch.dtype], Callable[[list[Any], Any], Any]],
    padded_class: type,
    new_pad: Callable[[list[Any], Any], Any],
    plan_padding: Callable[
        [Any, int, torch.dtype, torch.dtype, bool], tuple[tuple[int, ...], bool, int]
    ],
    pad_plainly: Callable[[tuple[Any, ...], Any], tuple[torch.Tensor, torch.Tensor]],
    open_deferred_pad: Callable[[Any, torch.device | None], Any],
    new_blobs: Callable[[], Any],
    describe_images: Callable[[Any, Any, torch.device | None], Any],
    find_overlap: Callable[[list[torch.Tensor]], int | None],
    warn_of_unmatched: Callable[[set[Any]], None],
    local_ranks: Callable[[], int],
) -> None: ...
def copy_batch(
    batch: Any, spec: Spec, background: bool, settled: bool, cuda_in_use: bool, /
) -> Copy: ...
def apply_last_steps(
    transform: Callable[[Any], Any] | None,
    out: Any,
    device: torch.device,
    exclude: frozenset[Any],
    batch: Any,
    /,
) -> Any: ...
def asker() -> object: ...
def unpack_slot(slot: Slot, objects: list[Any], spec: Spec, pin_results: bool, /) -> Any: ...
def copy_file(
    fd: int, arrays: list[tuple[int, torch.dtype, Sequence[int]]], spec: Spec, /
) -> Copy: ...
def fill_from_file(fd: int, places: list[tuple[int, torch.Tensor]], spec: Spec, /) -> Copy: ...
def copy_state(
    state: Any, earlier: Any, copy_other: Callable[[Any, Any, dict[int, Any]], Any], /
) -> Any: ...
def unlock_default_generator() -> None: ...
def set_resizable(tensor: torch.Tensor, resizable: bool, /) -> None: ...
def threads() -> int: ...
def staging_cap_bytes() -> int: ...
def staging_bytes() -> int: ...
def expect_upload(device: int, count: int, /) -> None: ...
def stop_threads() -> None: ...
def tolerate_graph_capture(device: int, is_target: bool, /) -> None: ...
def upload_stream(device: int, /) -> int: ...
