"""Saves a state in the background."""

import contextlib
import multiprocessing
import os
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from . import snapshots
from .atomic import checked_path, replacing

# Each unfinished save holds a copy of its state.
_MOST_UNFINISHED = 2


@dataclass
class _Outcome:
    path: Path
    error: BaseException | None = None
    was_seen: bool = False
    prints_at_once: bool = False
    process: int = field(default_factory=os.getpid)
    ended: threading.Event = field(default_factory=threading.Event)

    def print_unseen_error(self) -> None:
        if self.error is not None and not self.was_seen and self.process == os.getpid():
            self.was_seen = True
            print(f"mtc_loader: {self.path} was not saved:", file=sys.stderr)
            traceback.print_exception(self.error)


class SaveHandle:
    """A save that is under way. It goes on if the handle is dropped.

    Example:
        handle = save(model.state_dict(), "saved.pt")
        handle.get()
        assert handle.ready()
    """

    def __init__(self, outcome: _Outcome) -> None:
        self._outcome = outcome
        weakref.finalize(self, outcome.print_unseen_error)

    def ready(self) -> bool:
        """Whether the save has ended, with or without success. It never blocks."""
        return self._outcome.ended.is_set()

    def get(self) -> None:
        """Waits until the file is whole and flushed.

        Raises:
            OSError: The file could not be written. An older file of its name is as it was.
            RuntimeError: The save was started before a fork, or the copy from a GPU has failed.
        """
        outcome = self._outcome
        if outcome.process != os.getpid():
            raise RuntimeError("this save was started before a fork, and belongs to the parent")
        outcome.ended.wait()
        if outcome.error is not None:
            outcome.was_seen = True
            raise outcome.error


# The oldest is first. Holding a handle here delays the printing of its error until the save ends.
_unfinished: deque[tuple[_Outcome, SaveHandle]] = deque()
os.register_at_fork(after_in_child=_unfinished.clear)


def save(state: Any, path: str | os.PathLike[str]) -> SaveHandle:
    """Takes the whole state as it is now, and writes it in the background.

    The file appears once it is whole and flushed. Saves finish in order, and the program's exit
    waits for them. An error that nobody asks for with `get()` is printed.

    Args:
        state: Anything that `torch.save` takes. For safetensors, a flat mapping of tensors.
        path: A name that ends in `.safetensors` gives that format, and any other one a file for
            `torch.load`, with the CPU as its tensors' device.

    Raises:
        TypeError: The state holds a DTensor, or something that the format cannot hold.
        FileNotFoundError: The folder does not exist.
        ValueError: The path is a folder or a device.

    Example:
        handle = save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
        train_step({"images": images})
        handle.get()
    """
    outcome = _Outcome(checked_path(path))
    for earlier, _ in list(_unfinished)[: 1 - _MOST_UNFINISHED]:
        earlier.ended.wait()
    is_safetensors = os.fsdecode(path).endswith(".safetensors")
    write = snapshots.as_safetensors(state) if is_safetensors else snapshots.as_pickle(state)
    handle = SaveHandle(outcome)
    writer = threading.Thread(
        target=_run, args=([write], outcome), name="mtc_loader writer", daemon=False
    )
    # No exit handler runs in a child of multiprocessing, and none is added while the program exits.
    is_ending = not threading.main_thread().is_alive()
    outcome.prints_at_once = is_ending or multiprocessing.parent_process() is not None
    _unfinished.append((outcome, handle))
    if not is_ending:  # Nobody would wait for a thread that starts then.
        with contextlib.suppress(RuntimeError):  # The system may have no thread.
            writer.start()
    if writer.ident is None:
        writer.run()
    return handle


def _run(writes: list[Callable[[IO[bytes]], None]], outcome: _Outcome) -> None:
    """`writes` has one function, which is taken out so that nothing keeps its copy of the state."""
    try:
        while (oldest := _unfinished[0][0]) is not outcome:
            oldest.ended.wait()
        with replacing(outcome.path) as file:
            writes.pop()(file)
    except BaseException as error:
        outcome.error = _first_cause(error, outcome.path)
        if outcome.prints_at_once:
            outcome.print_unseen_error()
    finally:
        handle = _unfinished.popleft()[1]
        outcome.ended.set()
        del handle


def _first_cause(error: BaseException, path: Path) -> BaseException:
    """The error of the file, under its name. The frames are cleared, as they hold the state."""
    cause: BaseException | None = error
    while cause is not None:
        traceback.clear_frames(cause.__traceback__)
        if isinstance(cause, OSError) and cause.errno is not None:
            error = OSError(cause.errno, cause.strerror, str(path))
        cause = cause.__context__
    return error
