"""Trains on token sequences of different lengths, which are padded on the device."""

from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from mtc_loader import Pad, Prefetcher

WORDS = 20


def collate(texts: list[torch.Tensor]) -> dict[str, Any]:
    """The label is a text's most frequent word."""
    labels = torch.stack([text.mode().values for text in texts])
    return {"tokens": Pad(texts, multiple_of=8), "labels": labels}


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    texts = [torch.randint(WORDS, (5 + index % 40,)) for index in range(1984)]
    loader = DataLoader(texts, 64, num_workers=2, collate_fn=collate)
    model = nn.Embedding(WORDS, WORDS).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.3)
    for step, batch in enumerate(Prefetcher(loader, device)):
        tokens = batch["tokens"]
        scores = (model(tokens.values) * tokens.mask()[..., None]).sum(1) / tokens.lengths[:, None]
        loss = nn.functional.cross_entropy(scores, batch["labels"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
