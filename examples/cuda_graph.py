"""Captures a training step as a CUDA graph, and feeds its fixed inputs through `out=`.

Without a GPU, the same step runs uncaptured.
"""

from collections.abc import Callable

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from mtc_loader import Prefetcher


def captured(step: Callable[[], None]) -> Callable[[], None]:
    warm_up = torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        step()
    torch.cuda.current_stream().wait_stream(warm_up)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    rows = torch.randn(6400, 8)
    # Every batch must have the shape of `out`.
    loader = DataLoader(TensorDataset(rows, rows.sum(1, keepdim=True)), 64, drop_last=True)
    inputs, targets = torch.zeros(64, 8, device=device), torch.zeros(64, 1, device=device)
    model = nn.Linear(8, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    run = captured(step) if device.type == "cuda" else step
    for _ in Prefetcher(loader, device, out=[inputs, targets]):
        run()
    print(f"it has learnt to add: {bool((model.weight - 1).abs().max() < 0.01)}")


if __name__ == "__main__":
    main()
