"""Trains on a folder of JPEG files, whose pixels the GPU makes. Without one, it draws shapes."""

import argparse
import random
import tempfile
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from mtc_loader import Prefetcher, defer, open_image

SIDE = 32


def draw_shapes(root: Path) -> None:
    rng = random.Random(0)
    for split, count in (("train", 150), ("val", 25)):
        for shape in ("ellipse", "rectangle"):
            (folder := root / split / shape).mkdir(parents=True)
            for index in range(count):
                image = Image.new("RGB", (96, 80), tuple(rng.choices(range(90), k=3)))
                left, top = rng.randint(18, 30), rng.randint(12, 22)
                colour = tuple(rng.choices(range(150, 256), k=3))
                getattr(ImageDraw.Draw(image), shape)((left, top, left + 46, top + 46), colour)
                image.save(folder / f"{index}.jpg")


def train(root: Path, epochs: int) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    to_floats = [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]
    augment = [transforms.RandomResizedCrop(SIDE, (0.7, 1)), transforms.RandomHorizontalFlip()]
    centre = [transforms.Resize(SIDE + 4), transforms.CenterCrop(SIDE)]

    def batches_of(split: str, steps: list[nn.Module]) -> Prefetcher:
        transform = transforms.Compose(steps + to_floats)
        photos = ImageFolder(root / split, defer(transform), loader=open_image)
        loader = DataLoader(photos, 20, split == "train", num_workers=2, persistent_workers=True)
        return Prefetcher(loader, device)

    training, validation = batches_of("train", augment), batches_of("val", centre)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU()),
        *(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(32, len(training.dataset.classes))),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    for epoch in range(epochs):
        for images, labels in training:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        with torch.no_grad():
            right = sum(int((model(x).argmax(1) == labels).sum()) for x, labels in validation)
        print(f"epoch {epoch}: validation accuracy {right / len(validation.dataset):.2f}")
    print(training.stats())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", type=Path, help="a folder with train/ and val/ in it")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        if args.root is None:
            draw_shapes(Path(folder))
        train(args.root or Path(folder), args.epochs)


if __name__ == "__main__":
    main()
