"""Sends a DataLoader's indices to its workers without the thread that their queue has for that.

That thread would wake for each batch, and take the GIL from the step twice.
"""

import pickle
import select
import threading
import weakref
from typing import Any

from .. import _compat

# A pipe takes so much in one write, with the queue's header. No interrupt can then cut it in two.
_MOST_BYTES = select.PIPE_BUF - 4
_PLAIN = frozenset((int, bool, type(None)))


class _Tasks:
    """Stands in for one worker's queue."""

    def __init__(self, tasks: Any) -> None:
        self._tasks = tasks
        self._send = _compat.sender_for(tasks)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tasks, name)

    def put(self, task: Any, *args: Any, **kwargs: Any) -> None:
        # A later loop may run on the main thread, where Ctrl-C could interrupt the sending.
        send = None if threading.current_thread() is threading.main_thread() else self._send
        # If the worker has received all earlier tasks, this one overtakes none, and has room.
        if send and task is not None and _is_plain(task) and self._tasks.qsize() == 0:
            pickled = pickle.dumps(task)
            if len(pickled) > _MOST_BYTES:
                # Later tasks are likely to be as long, and the queue would pickle each one again.
                self._send = None
            elif send(pickled):
                return
        self._tasks.put(task, *args, **kwargs)


def _is_plain(part: Any) -> bool:
    """Whether pickling it runs nobody's code, and may give few enough bytes."""
    if type(part) not in (list, tuple):
        return type(part) in _PLAIN
    if len(part) > _MOST_BYTES:
        return False
    return _PLAIN.issuperset(map(type, part)) or (type(part) is tuple and all(map(_is_plain, part)))


def take_over_tasks(iterator: object) -> None:
    """Does nothing unless it is a known iterator over workers."""
    if queues := _compat.wrap_task_queues(iterator, _Tasks):
        # An error can leave the iterator to the garbage collector. If that found these queues to be
        # garbage too, it would end them first, and then wait five seconds for each worker.
        weakref.finalize(iterator, queues.clear).atexit = False
