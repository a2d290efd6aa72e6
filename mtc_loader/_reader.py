"""The thread that reads a source ahead of its consumer."""

import contextlib
import contextvars
import math
import threading
from collections.abc import Iterator
from queue import SimpleQueue

import torch

from ._extension import _C
from ._feed import Entry, Feed


class ThreadState:
    """The device, streams and grad mode of the thread that makes it."""

    def __init__(self, target: torch.device) -> None:
        self.variables = contextvars.copy_context()
        self._target = target
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._streams = []
        if torch.cuda.is_initialized():
            self._streams.append(torch.cuda.current_stream())
            if target.type == "cuda":
                self._streams.append(torch.cuda.current_stream(target))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        if self._streams:
            _C.tolerate_graph_capture(self._streams[-1].device_index, self._target.type == "cuda")
        with contextlib.ExitStack() as stack:
            # Unlike set_device, these guards give a GPU that is merely the default no context.
            if self._streams and self._streams[0].device_index != 0:
                stack.enter_context(torch.cuda.device(self._streams[0].device))
            for stream in self._streams:
                if stream != torch.cuda.default_stream(stream.device):
                    torch.cuda.set_stream(stream)
            if self._streams and torch.cuda.current_device() != self._streams[0].device_index:
                stack.enter_context(torch.cuda.device(self._streams[0].device))
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            yield


class Reader:
    """Makes one pull for each permit, and queues the entry.

    It leaves when stopped, after an error or the end, or at `limit` pulls. The last thing that it
    queues is always None, so a consumer never waits for a reader that has left.
    """

    def __init__(
        self,
        feed: Feed,
        entries: "SimpleQueue[Entry | None]",
        state: ThreadState,
        permits: int,
        limit: float = math.inf,
    ) -> None:
        self._feed = feed
        self._entries = entries
        self._limit = limit
        self._stopping = False
        self._permits = _C.Permits()
        for _ in range(permits):
            self.permit()
        self._thread = threading.Thread(
            target=state.variables.copy().run,
            args=(self._run, state),
            name="mtc_loader reader",
            daemon=True,
        )
        self._thread.start()

    def permit(self, delay: float = 0.0) -> None:
        """Allows one more pull, which leaves the GIL alone for `delay` seconds."""
        self._permits.give(delay)

    def stop(self, patience: float | None) -> None:
        """Waits for the thread to leave, unless its source holds it for longer than `patience`."""
        self._stopping = True
        self.permit()
        if threading.current_thread() is self._thread:
            return  # The garbage collector can run anywhere.
        self._thread.join(patience)
        while self._thread.is_alive() and not self._feed.in_source:
            self._thread.join(0.1)

    def _run(self, state: ThreadState) -> None:
        try:
            with state.applied():
                while self._read_one():
                    pass
        except BaseException as error:
            self._entries.put(Entry(error=error))
        finally:
            self._entries.put(None)

    def _read_one(self) -> bool:
        self._permits.take()
        if self._stopping:
            return False
        entry = self._feed.pull()
        if entry.copy is None:
            self._entries.put(entry)
            del entry  # The error's traceback leads to this frame, which would make a cycle.
            return False
        entry.copy.prepare()
        self._entries.put(entry)
        self._feed.release_sources(wait=False)
        return self._feed.pulled < self._limit
