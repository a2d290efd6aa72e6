"""What a deferred tensor holds: a recipe at first, and the real tensor once that is computed."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .replay import blob_of, canvas_of, replay_item
from .steps import PASTE, WRITE, Steps
from .tables import Table


class Picture(NamedTuple):
    """The recipe of one image, to which arithmetic and patches can still be added."""

    steps: Steps
    table: Table
    #: The numbers of a `paste` step, and its values.
    patches: tuple[tuple[tuple[int, ...], torch.Tensor], ...] = ()


class Stack(NamedTuple):
    """The recipe of several images."""

    items: list[Steps]


def item_of(tensor: torch.Tensor) -> Steps:
    """The steps that copy a real tensor of three dimensions."""
    return ((PASTE, blob_of(tensor), (0, 0, 0, *tensor.shape, False)),)


@dataclass(slots=True)
class Contents:
    """A deferred tensor and its aliases share one of these, and so see each other's writes."""

    recipe: Picture | Stack | None
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    real: torch.Tensor | None = None

    @staticmethod
    def of_picture(picture: Picture, shape: torch.Size) -> "Contents":
        table = picture.table
        return Contents(picture, shape, table.strides(shape[1], shape[2]), table.dtype)

    @staticmethod
    def of_stack(stack: Stack, shape: torch.Size, dtype: torch.dtype) -> "Contents":
        strides = tuple(shape[dim + 1 :].numel() for dim in range(len(shape)))
        return Contents(stack, shape, strides, dtype)

    @staticmethod
    def of_real(real: torch.Tensor) -> "Contents":
        return Contents(None, real.shape, real.stride(), real.dtype, real)

    def items(self) -> list[Steps]:
        """The steps of each image, as they are now."""
        if not isinstance(self.recipe, Picture):
            return [] if self.recipe is None else self.recipe.items
        steps, table, patches = self.recipe
        pastes = [(PASTE, blob_of(values), place) for place, values in patches]
        return [(*steps, (WRITE, table.blob, (0, 0, 0)), *pastes)]

    def computed(self) -> torch.Tensor:
        if self.real is None:
            with torch.inference_mode(False):  # The tensor may outlive that mode.
                real = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")
                for index, steps in enumerate(self.items()):
                    replay_item(steps, canvas_of(real, index))
            if self.real is None:  # Another thread may have been quicker.
                self.real, self.recipe = real, None
        return self.real
