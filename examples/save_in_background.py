"""Saves checkpoints while training goes on. Each has the state of the step that asked for it."""

import tempfile
from pathlib import Path

import torch

from mtc_loader import save


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.TransformerEncoderLayer(512, 4, device=device)
    optimizer = torch.optim.AdamW(model.parameters())
    saves, weights = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for step in range(1, 10):
            optimizer.zero_grad()
            model(torch.rand(16, 8, 512, device=device)).square().mean().backward()
            optimizer.step()
            if step % 3 == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                saves[step] = save(state, Path(folder, f"step{step}.pt"))
                weights[step] = model.linear1.weight.detach().to("cpu", copy=True)
        same = True
        for step, handle in saves.items():
            handle.get()  # This raises the error of a save that failed.
            state = torch.load(Path(folder, f"step{step}.pt"))
            same &= torch.equal(state["model"]["linear1.weight"], weights[step])
            same &= int(state["optimizer"]["state"][0]["step"]) == step
    print(f"saved {len(saves)} checkpoints; each has its step's state: {same}")


if __name__ == "__main__":
    main()
