"""What a pass needs only if it reads ahead, or if its iterator is kept for the next loop."""

from .forks import join_readers_of
from .history import Snapshot
from .losses import Losses
from .read_ahead import ReadAhead, passes_over

__all__ = ["Losses", "ReadAhead", "Snapshot", "join_readers_of", "passes_over"]
