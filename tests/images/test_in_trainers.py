"""Each trainer gets its batches from deferred images, and trains to the same weights."""

import pytest
import torch
from photos import Photos, assorted, classic, seeded
from support import assert_same, library
from torch.utils.data import DataLoader

from mtc_loader import Prefetcher

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("_new_accelerator")]


def collate(samples):
    images = [image for image, _ in samples]
    return {"pixels": torch.stack(images), "real": torch.tensor(type(images[0]) is torch.Tensor)}


def lightning(photos, device, workers, seen, _folder):
    class Module(library("lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            seen.append(batch)
            return self.weight * batch["pixels"].mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    callback = library("mtc_loader.lightning").PrefetchCallback()
    trainer = library("lightning").Trainer(
        accelerator=device.type, devices=1, max_epochs=1, callbacks=[callback], **quiet
    )
    trainer.fit(Module(), DataLoader(photos, 4, num_workers=workers, collate_fn=collate))


def hugging_face(photos, device, workers, seen, folder):
    transformers = library("transformers")

    class Model(torch.nn.Linear):
        def forward(self, **batch):
            seen.append(batch)
            return {"loss": self.weight.sum() * batch["pixels"].mean()}

    options = {
        "use_cpu": device.type == "cpu",
        "dataloader_num_workers": workers,
        "remove_unused_columns": False,
    }
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=4, num_train_epochs=1, save_strategy="no", **options
    )
    trainer = transformers.Trainer(Model(1, 1), arguments, collate, photos)
    library("mtc_loader.transformers").enable_prefetch(trainer).train()


def accelerate(photos, device, workers, seen, _folder):
    accelerator = library("accelerate").Accelerator(cpu=device.type == "cpu")
    seen += Prefetcher(
        accelerator.prepare(DataLoader(photos, 4, num_workers=workers, collate_fn=collate))
    )


def fabric(photos, device, workers, seen, _folder):
    ours = library("lightning").Fabric(accelerator=device.type, devices=1)
    seen += Prefetcher(
        ours.setup_dataloaders(DataLoader(photos, 4, num_workers=workers, collate_fn=collate))
    )


def nodes(photos, device, workers, seen, _folder):
    module, loader = (
        library("torchdata.nodes"),
        DataLoader(photos, 4, num_workers=workers, collate_fn=collate),
    )
    seen += module.Loader(
        library("mtc_loader.torchdata").PrefetchNode(module.IterableWrapper(loader), device)
    )


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("train", [lightning, hugging_face, accelerate, fabric, nodes])
def test_a_trainer_gets_the_plain_pixels_from_deferred_samples(engine, train, workers, tmp_path):
    def run(deferred):
        seen, photos = [], Photos(assorted(8), classic(), deferred)
        seeded(0, lambda: train(photos, engine, workers, seen, str(tmp_path)))
        return [x["pixels"] for x in seen], [x["real"].item() for x in seen]

    assert_same(run(True), (run(False)[0], [False, False]))
