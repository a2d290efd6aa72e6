"""The detector under Lightning, where the callback is the only change."""

import lightning
import torch
from digits import Batch, detection_loss, detector, scene_loader

from mtc_loader.lightning import PrefetchCallback


class Detector(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = detector()

    def training_step(self, batch: Batch) -> torch.Tensor:
        loss = detection_loss(self.model(batch["images"]), batch["targets"])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=5e-3)


if __name__ == "__main__":
    trainer = lightning.Trainer(
        callbacks=[PrefetchCallback()], max_epochs=2, logger=False, enable_checkpointing=False
    )
    trainer.fit(Detector(), scene_loader(steps=20))
    print(f"final loss {trainer.callback_metrics['loss']:.3f}")
