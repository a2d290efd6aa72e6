"""Saves a model with its optimizer, and loads both straight to the GPU if there is one."""

import tempfile
from pathlib import Path

import torch

from mtc_loader import load


def main() -> None:
    model = torch.nn.TransformerEncoderLayer(256, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pt")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
        state = load(path)

    # With assign=True the model takes the loaded tensors, so its own never need memory.
    with torch.device("meta"):
        restored = torch.nn.TransformerEncoderLayer(256, 4)
    restored.load_state_dict(state["model"], assign=True)
    torch.optim.AdamW(restored.parameters()).load_state_dict(state["optimizer"])
    same = torch.equal(restored.linear1.weight.cpu(), model.linear1.weight)
    print(f"loaded to {restored.linear1.weight.device}; weights equal: {same}")


if __name__ == "__main__":
    main()
