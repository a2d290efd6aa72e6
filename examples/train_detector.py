"""Trains a digit detector twice, with per-tensor `.to()` and with a Prefetcher."""

import argparse
import sys
import time
from collections.abc import Iterable

import torch
from digits import Batch, detection_loss, detector, scene_loader
from tqdm.auto import tqdm

from mtc_loader import Prefetcher

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def move_each_tensor(batch: Batch) -> Batch:
    targets = [{k: v.to(DEVICE) for k, v in target.items()} for target in batch["targets"]]
    return {"images": batch["images"].to(DEVICE), "targets": targets}


def train(title: str, batches: Iterable[Batch], steps: int) -> list[float]:
    torch.manual_seed(0)
    model = detector().to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    losses = []
    began = time.perf_counter()
    for batch in tqdm(batches, title, steps):
        loss = detection_loss(model(batch["images"]), batch["targets"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    history = torch.stack(losses).tolist()
    seconds = time.perf_counter() - began
    print(f"{title}: loss {history[0]:.3f} -> {history[-1]:.3f} in {seconds:.1f} s on {DEVICE}")
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    torch.backends.cudnn.deterministic = True
    loader = scene_loader(steps)

    with Prefetcher(loader, DEVICE) as prefetcher:
        prefetched = train("Prefetcher", prefetcher, steps)
        print(prefetcher.stats())
    plain = train("per-tensor .to()", map(move_each_tensor, loader), steps)

    if prefetched != plain:
        sys.exit("The losses differ.")
    print("The losses are identical at every step.")


if __name__ == "__main__":
    main()
