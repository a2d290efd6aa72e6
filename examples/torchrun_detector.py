"""The detector under DDP: `torchrun --nproc-per-node=2 examples/torchrun_detector.py`."""

import os

import torch
import torch.distributed as dist
from digits import Scenes, collate, detection_loss, detector
from torch.utils.data import DataLoader, DistributedSampler

from mtc_loader import Prefetcher


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(detector().to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    scenes = Scenes(640)
    sampler = DistributedSampler(scenes)
    loader = DataLoader(scenes, 32, sampler=sampler, num_workers=1, collate_fn=collate)

    with Prefetcher(loader, device) as batches:
        for epoch in range(2):
            batches.sampler.set_epoch(epoch)
            for batch in batches:
                loss = detection_loss(model(batch["images"]), batch["targets"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            print(f"rank {dist.get_rank()}, epoch {epoch}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
