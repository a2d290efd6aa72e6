"""Saves checkpoints while training goes on. Each has the weights of the step that asked for it."""

import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from mtc_loader import start_copy


def save_later(writer: ThreadPoolExecutor, model: torch.nn.Module, path: Path) -> Future[None]:
    state = model.state_dict()
    if not next(model.parameters()).is_cuda:  # A tensor on the CPU would come back as it is.
        state = {name: tensor.clone() for name, tensor in state.items()}
    handle = start_copy(state, "cpu")

    def write() -> None:
        # Given a path, torch.save holds the GIL while it empties an older file of that name.
        with path.open("wb") as file:
            torch.save(handle.get(), file)

    return writer.submit(write)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.TransformerEncoderLayer(512, 4, device=device)
    optimizer = torch.optim.AdamW(model.parameters())
    saves, expected = [], {}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as writer:
        for step in range(9):
            if step % 3 == 0:
                path = Path(folder, f"step{step}.pt")
                saves.append(save_later(writer, model, path))
                expected[path] = model.linear1.weight.detach().clone()
            optimizer.zero_grad()
            model(torch.rand(16, 8, 512, device=device)).square().mean().backward()
            optimizer.step()
        for save in saves:
            save.result()  # Raises the error of a save that failed.
        same = all(
            torch.equal(torch.load(path)["linear1.weight"], weight.cpu())
            for path, weight in expected.items()
        )
    print(f"saved {len(saves)} checkpoints; each has its step's weights: {same}")


if __name__ == "__main__":
    main()
