"""The detector under Lightning Fabric. Set the loader up first, then wrap it."""

import torch
from digits import detection_loss, detector, scene_loader
from lightning import Fabric

from mtc_loader import Prefetcher


def main() -> None:
    fabric = Fabric(devices=1)
    model = detector()
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=5e-3))
    for batch in Prefetcher(fabric.setup_dataloaders(scene_loader(steps=20))):
        loss = detection_loss(model(batch["images"]), batch["targets"])
        fabric.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    print(f"final loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
