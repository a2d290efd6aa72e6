"""Carries what a thread has switched on over to the reader's thread."""

import contextlib
import contextvars
from collections.abc import Callable
from functools import partial

import torch

from ..._extension import _C


def _streams(target: torch.device) -> list[torch.cuda.Stream]:
    """The current stream of the current GPU, and then that of a target which is another."""
    if not torch.cuda.is_initialized():
        return []
    current = torch.cuda.current_device()
    indexes = {current: None, target.index if target.type == "cuda" else current: None}
    return [torch.cuda.current_stream(index) for index in indexes]


class ThreadState:
    """The context variables, device, streams and PyTorch modes of the thread that makes it."""

    def __init__(self, target: torch.device) -> None:
        self._variables = contextvars.copy_context()
        self._modes = _C.TorchThreadState()
        self._target = target
        self._streams = _streams(target)

    def run(self, function: Callable[[], None]) -> None:
        """Calls the function in that state, which is not undone, so the thread must then end."""
        self._variables.copy().run(self._modes.run, partial(self._run_on_streams, function))

    def _run_on_streams(self, function: Callable[[], None]) -> None:
        # Nothing would empty this thread's cache, which would keep casts of outdated weights.
        torch.set_autocast_cache_enabled(False)
        if self._streams:
            _C.tolerate_graph_capture(self._streams[-1].device_index, self._target.type == "cuda")
        with contextlib.ExitStack() as stack:
            # Unlike set_device, these guards give a GPU that is merely the default no context.
            if self._streams and self._streams[0].device_index != 0:
                stack.enter_context(torch.cuda.device(self._streams[0].device))
            for stream in self._streams:
                if stream != torch.cuda.default_stream(stream.device):
                    with torch.cuda.device(stream.device):
                        torch.cuda.set_stream(stream)
            function()
