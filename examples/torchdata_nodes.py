"""A graph of torchdata's nodes that ends on the GPU, and resumes where its consumer was."""

import itertools

import torch
from digits import Batch, Scenes, collate
from torchdata import nodes

from mtc_loader.torchdata import PrefetchNode


def new_loader() -> nodes.Loader[Batch]:
    scenes = nodes.MapStyleWrapper(Scenes(64), torch.utils.data.SequentialSampler(range(64)))
    return nodes.Loader(PrefetchNode(nodes.Mapper(nodes.Batcher(scenes, 8), collate), depth=2))


def main() -> None:
    loader = new_loader()
    batches = iter(loader)
    for batch in itertools.islice(batches, 3):
        print(f"{len(batch['targets'])} scenes on {batch['images'].device}")
    resumed = new_loader()
    resumed.load_state_dict(loader.state_dict())
    pairs = zip(batches, resumed, strict=True)
    print(f"resumed exactly: {all(torch.equal(a['images'], b['images']) for a, b in pairs)}")


if __name__ == "__main__":
    main()
