"""Saves a model with its optimizer, and loads both straight to the GPU if there is one."""

import tempfile
from pathlib import Path

import torch

from mtc_loader import load, load_into


def main() -> None:
    model = torch.nn.TransformerEncoderLayer(256, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    restored = torch.nn.TransformerEncoderLayer(256, 4)
    restored.to("cuda" if torch.cuda.is_available() else "cpu")
    with tempfile.TemporaryDirectory() as folder:
        torch.save(model.state_dict(), Path(folder, "model.pt"))
        torch.save(optimizer.state_dict(), Path(folder, "optimizer.pt"))

        load_into(restored, folder)  # The weights are never on the GPU twice.
        state = load(Path(folder, "optimizer.pt"))
    torch.optim.AdamW(restored.parameters()).load_state_dict(state)
    same = torch.equal(restored.linear1.weight.cpu(), model.linear1.weight)
    print(f"loaded to {restored.linear1.weight.device}; weights equal: {same}")


if __name__ == "__main__":
    main()
