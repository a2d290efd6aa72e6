"""Lets go of a DataLoader's workers without waiting for one that is stalled."""

import sys
import threading

#: How long a source may hold up a `break` or a `close()`, in seconds.
MAX_WAIT_SECONDS = 1.0


def dispose(last_references: list[object]) -> None:
    """Empties the list on a thread, as a loader's iterator waits 5 s for each stalled worker."""
    if sys.is_finalizing():
        return
    thread = threading.Thread(target=last_references.clear, name="mtc_loader closer", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # The process is ending, or is at its limit of threads.
        last_references.clear()
    else:
        thread.join(MAX_WAIT_SECONDS)
