"""Guards a layer that needs contiguous input, and finds out which callers make it copy."""

import logging

import torch

from mtc_loader import contiguity_report, enforce_contiguity


class SplitHeads(torch.nn.Module):
    @enforce_contiguity
    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens.view(-1, 16)


def main() -> None:
    logging.basicConfig(level=logging.INFO)
    layer = SplitHeads()
    tokens = torch.rand(8, 128, 64)
    layer(tokens)
    layer(tokens.transpose(0, 1))
    print(contiguity_report())


if __name__ == "__main__":
    main()
