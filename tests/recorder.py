"""A Lightning model that writes down what it is given."""

import importlib

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

QUIET = {
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": False,
    "logger": False,
    "devices": 1,
}


def recorder_class(package="lightning.pytorch"):
    class Recorder(importlib.import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))
            self.seen = []

        def note(self, batch):
            leaves = [leaf for leaf in tree_leaves(batch) if leaf is not None]
            assert all(leaf.device == self.device for leaf in leaves)
            loss = sum((self.weight * leaf.float() / 10 - 1).square().mean() for leaf in leaves)
            self.seen.append(
                [self.trainer.state.stage.value, [x.tolist() for x in leaves], loss.item()]
            )
            return loss

        def training_step(self, batch):
            return self.note(batch)

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.note(batch)

        test_step = predict_step = validation_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    return Recorder


def shuffled(length=12, cls=DataLoader, **options):
    generator = torch.Generator().manual_seed(length)
    return cls(torch.arange(length), batch_size=2, shuffle=True, generator=generator, **options)
