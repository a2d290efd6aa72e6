"""What each rank runs under torchrun: every set-up with and without us, compared."""

import os
import sys
import tempfile
import warnings

import lightning
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from language_model import Stream, new_trainer
from recorder import QUIET, recorder_class, shuffled
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from mtc_loader import _C, Prefetcher
from mtc_loader.lightning import PrefetchCallback
from mtc_loader.transformers import enable_prefetch

KIND = sys.argv[1]
RANKS = int(os.environ["WORLD_SIZE"])
DEVICE = (
    torch.device("cuda", int(os.environ["LOCAL_RANK"])) if KIND == "cuda" else torch.device("cpu")
)


def unwrapped(loader):
    return loader


def wrapped(loader):
    return Prefetcher(loader, KIND, depth=3)


class Logged(Prefetcher):
    def __iter__(self):
        return super().__iter__()


def train(wrap, parallel):
    torch.manual_seed(0)
    model = parallel(torch.nn.Linear(1, 2).to(DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    data = torch.arange(16.0).view(-1, 1)
    loader = wrap(DataLoader(data, 2, sampler=DistributedSampler(data), num_workers=1))
    seen = []
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            assert wrap is unwrapped or batch.device == DEVICE
            loss = model(batch.to(DEVICE)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen.append((batch.tolist(), loss.item()))
    return seen


def fit(callbacks, wrap=unwrapped):
    torch.manual_seed(0)
    model = recorder_class()()
    options = QUIET | {"devices": RANKS, "strategy": "ddp", "max_epochs": 2}
    trainer = lightning.Trainer(accelerator=KIND, callbacks=callbacks, **options)
    trainer.fit(model, wrap(shuffled(16, num_workers=1)))
    return model.seen


def accelerate(wrap):
    accelerator = Accelerator(cpu=KIND == "cpu", gradient_accumulation_steps=4)
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1), shuffled(37, num_workers=1))
    loader, seen = wrap(loader), []
    for batch in loader:
        with accelerator.accumulate(model):
            gathered = accelerator.gather_for_metrics(batch)
            seen.append((batch.tolist(), gathered.tolist(), accelerator.sync_gradients))
    assert sorted(item for _, gathered, _ in seen for item in gathered) == list(range(37))
    assert wrap is unwrapped or loader.stats().worker_batches == len(seen)
    return seen


def fabric(wrap):
    launcher = lightning.Fabric(accelerator=KIND, devices=RANKS, strategy="ddp")
    launcher.launch()
    loader = wrap(launcher.setup_dataloaders(shuffled(16, num_workers=1)))
    return [(batch.tolist(), batch.device) for _ in range(2) for batch in loader]


def hugging_face(enable, **options):
    with tempfile.TemporaryDirectory() as folder:
        trainer = enable(new_trainer(DEVICE, folder, dataloader_num_workers=1, **options))
        loss = trainer.train().training_loss
        return (
            trainer.seen,
            loss,
            trainer.evaluate()["eval_loss"],
            trainer.state.num_input_tokens_seen,
        )


def main():
    warnings.simplefilter("ignore")
    if KIND == "cuda":
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if KIND == "cuda" else "gloo")
    assert _C.threads() <= max(1, len(os.sched_getaffinity(0)) // RANKS)
    mesh = torch.distributed.device_mesh.init_device_mesh(KIND, (RANKS,))
    ddp = torch.nn.parallel.DistributedDataParallel
    for parallel in (ddp, lambda model: fully_shard(model, mesh=mesh)):
        assert train(wrapped, parallel) == train(unwrapped, parallel)
    seen = fit([PrefetchCallback()])
    assert len(seen) == 2 * 8 // RANKS
    assert seen == fit([])
    for wrap in (wrapped, Logged, lambda loader: wrapped(wrapped(loader))):
        with pytest.raises(RuntimeError, match="PrefetchCallback"):
            fit([], wrap)
    assert fabric(wrapped) == fabric(unwrapped)
    assert accelerate(wrapped) == accelerate(unwrapped)
    for options in ({}, {"dataset": Stream(), "max_steps": 4}):
        assert hugging_face(enable_prefetch, **options) == hugging_face(unwrapped, **options)
    accelerator = Accelerator(cpu=KIND == "cpu")
    assert len(accelerator.prepare(wrapped(shuffled()))) == len(accelerator.prepare(shuffled()))
    if RANKS > 1:
        with pytest.warns(UserWarning, match="not sharded"):
            iter(wrapped(shuffled()))
    print("rank agrees")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
