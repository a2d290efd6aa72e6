"""Takes back the random numbers that a DataLoader's sampler drew for batches that nobody took.

A sampler draws once more when it runs out. Had it not been read ahead, a `break` might have come
first, and the next epoch would be shuffled from the generator's earlier state.
"""

from typing import NamedTuple

import torch


class _Draw(NamedTuple):
    entry: int
    before: torch.Tensor
    after: torch.Tensor


class Draws:
    """Follows one generator. It never takes back a draw that somebody else's has followed."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        self._known: torch.Tensor | None = None
        self._made: list[_Draw] = []
        self._undone: list[_Draw] = []

    def before_draw(self) -> None:
        state = self._generator.get_state()
        if self._known is not None and not torch.equal(state, self._known):
            self._made = []
        self._known = state

    def after_draw(self, entry: int, delivered: int) -> None:
        before, after = self._known, self._generator.get_state()
        if before is not None and not torch.equal(before, after):
            ahead = [draw for draw in self._made if draw.entry > delivered]
            self._made = [*ahead, _Draw(entry, before, after)]
        self._known = after

    def undo(self, delivered: int) -> None:
        ahead = [draw for draw in self._made if draw.entry > delivered]
        if ahead and self._move(ahead[-1].after, ahead[0].before):
            self._undone = ahead
        self._made = []

    def redo(self) -> None:
        """For a pass that goes on after all."""
        undone = self._undone
        if undone and self._move(undone[0].before, undone[-1].after):
            self._made = undone
        self._undone = []

    def forget(self) -> None:
        self._known, self._made, self._undone = None, [], []

    def _move(self, origin: torch.Tensor, state: torch.Tensor) -> bool:
        if not torch.equal(self._generator.get_state(), origin):
            return False
        self._generator.set_state(state)
        self._known = state
        return True
