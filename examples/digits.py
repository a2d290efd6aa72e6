"""Scenes of handwritten digits, and a small detector for them.

The digits are scikit-learn's copy of the UCI "Optical Recognition of Handwritten Digits" data, by
E. Alpaydin and C. Kaynak.
"""

from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset

GRID = 4
CELL = 12
BACKGROUND = 10

Target = dict[str, torch.Tensor]
Batch = dict[str, Any]


class Scenes(Dataset[tuple[torch.Tensor, Target]]):
    """One to six digits, each somewhere inside a cell of a grid."""

    def __init__(self, length: int) -> None:
        digits = load_digits()
        self._glyphs = torch.tensor(digits.images, dtype=torch.float32) / 16
        self._labels = torch.tensor(digits.target)
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Target]:
        rng = torch.Generator().manual_seed(index)
        count = int(torch.randint(1, 7, (), generator=rng))
        cells = torch.randperm(GRID * GRID, generator=rng)[:count]
        picks = torch.randint(len(self._labels), (count,), generator=rng)
        corners = torch.stack([cells % GRID, cells // GRID], dim=1) * CELL
        corners += torch.randint(CELL - 8 + 1, (count, 2), generator=rng)
        image = torch.zeros(1, GRID * CELL, GRID * CELL)
        for (x, y), glyph in zip(corners.tolist(), self._glyphs[picks], strict=True):
            image[0, y : y + 8, x : x + 8] = glyph
        boxes = torch.cat([corners, corners + 8], dim=1).float()
        return image, {"boxes": boxes, "labels": self._labels[picks]}


def collate(scenes: list[tuple[torch.Tensor, Target]]) -> Batch:
    images, targets = zip(*scenes, strict=True)
    return {"images": torch.stack(images), "targets": list(targets)}


def scene_loader(steps: int, workers: int = 2, **options: Any) -> DataLoader[Any]:
    return DataLoader(Scenes(32 * steps), 32, num_workers=workers, collate_fn=collate, **options)


def detector() -> nn.Module:
    """For each cell: ten digit scores, one for the background, and the box's corner."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 96, CELL // 2, stride=CELL // 2),
        nn.BatchNorm2d(96),
        nn.ReLU(),
        nn.Conv2d(96, BACKGROUND + 3, 1),
    )


def detection_loss(output: torch.Tensor, targets: list[Target]) -> torch.Tensor:
    output = output.flatten(2).transpose(1, 2).flatten(0, 1)
    corners = torch.cat([target["boxes"] for target in targets])[:, :2]
    scenes = torch.cat([torch.full_like(t["labels"], i) for i, t in enumerate(targets)])
    column, row = (corners // CELL).long().unbind(dim=1)
    cells = (scenes * GRID + row) * GRID + column
    classes = torch.full((len(output),), BACKGROUND, device=output.device)
    classes[cells] = torch.cat([target["labels"] for target in targets])
    classifying = nn.functional.cross_entropy(output[:, :-2], classes)
    return classifying + nn.functional.smooth_l1_loss(output[cells, -2:], corners % CELL / 4)
