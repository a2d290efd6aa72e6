"""Uploads the targets while the forward pass runs, since only the loss needs them."""

import torch
from digits import detection_loss, detector, scene_loader

from mtc_loader import start_copy


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = detector().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step, batch in enumerate(scene_loader(steps=31, workers=0)):
        images = start_copy(batch["images"], device)
        targets = start_copy(batch["targets"], device)
        output = model(images.get())
        loss = detection_loss(output, targets.get())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
