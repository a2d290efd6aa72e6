"""The detector under Accelerate, resumed in the middle of an epoch. Prepare first, then wrap."""

import torch
from accelerate import Accelerator
from digits import detection_loss, detector, scene_loader

from mtc_loader import Prefetcher


def main() -> None:
    accelerator = Accelerator(gradient_accumulation_steps=2)
    model = detector()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, scene_loader(steps=20))
    batches = Prefetcher(loader)
    for batch in accelerator.skip_first_batches(batches, 4):
        with accelerator.accumulate(model):
            loss = detection_loss(model(batch["images"]), batch["targets"])
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
    print(f"final loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
