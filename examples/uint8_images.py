"""Sends images as bytes, and normalises them on the device."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

from mtc_loader import Prefetcher


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    digits = load_digits()  # See digits.py for whose data this is.
    images = torch.tensor(digits.images, dtype=torch.uint8)[:, None]
    loader = DataLoader(list(zip(images, digits.target, strict=True)), 56, num_workers=2)
    mean, deviation = images.float().mean().to(device), images.float().std().to(device)

    def normalise(batch: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        return (batch[0] - mean) / deviation, batch[1]

    model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.LazyLinear(10))
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=0.01)
    for step, (pixels, labels) in enumerate(Prefetcher(loader, device, transform=normalise)):
        loss = nn.functional.cross_entropy(model(pixels), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
