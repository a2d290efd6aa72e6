"""Training jobs as their communities write them. Each needs a GPU and the library it names."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, TensorDataset

Step = Callable[[Any], Any]
WORKERS: dict[str, Any] = {"num_workers": 8, "pin_memory": True, "persistent_workers": True}


@dataclass
class Job:
    #: Makes the loader, tuned as its library advises.
    loader: Callable[[], Iterable[Any]]
    step: Step
    #: Whether the job's best practice is to copy one batch ahead, on a second stream.
    side_stream: bool = False


class Repeated(Dataset[Any]):
    """Prepared samples, so that decoding does not set the pace."""

    def __init__(self, samples: list[Any], length: int) -> None:
        self._samples, self._length = samples, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._samples[index % len(self._samples)]


def trainer(model: nn.Module, loss_of: Callable[[Any], torch.Tensor]) -> Step:
    optimizer = torch.optim.AdamW(model.cuda().parameters(), 1e-5, fused=True)

    def step(batch: Any) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def graphs(size: int = 128) -> Job:
    """PyG's GIN on molecules."""
    from torch_geometric import nn as gnn
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader

    def molecule(atoms: int) -> Any:
        bonds = torch.randint(atoms, (2, 2 * atoms))
        return Data(torch.rand(atoms, 9), bonds, torch.rand(2 * atoms, 3), torch.rand(1, 1))

    def loss_of(batch: Any) -> torch.Tensor:
        atoms = model(batch.x, batch.edge_index)
        pooled = gnn.global_add_pool(atoms, batch.batch, batch.num_graphs)
        return functional.mse_loss(pooled.float(), batch.y)

    model = gnn.GIN(9, 300, 5, 1, norm="batch_norm")
    data = Repeated([molecule(10 + index % 30) for index in range(999)], size * 150)
    return Job(lambda: GraphLoader(data, size, **WORKERS), trainer(model, loss_of))


def volumes(size: int = 8) -> Job:
    """MONAI's UNet on patches of 96 voxels a side."""
    from monai import data, losses
    from monai.networks.nets import UNet

    def patch() -> dict[str, Any]:
        image = torch.rand(1, 96, 96, 96)
        return {"image": data.MetaTensor(image), "label": data.MetaTensor(image.round())}

    dice = losses.DiceLoss(to_onehot_y=True, softmax=True)
    model = UNet(3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2)
    step = trainer(model, lambda batch: dice(model(batch["image"]), batch["label"]))
    patches = Repeated([patch() for _ in range(8)], size * 70)
    return Job(lambda: data.DataLoader(patches, batch_size=size, **WORKERS), step)


def photos() -> list[tuple[torch.Tensor, int]]:
    return [(torch.randint(256, (3, 224, 224), dtype=torch.uint8), index) for index in range(200)]


def images(size: int = 128) -> Job:
    """torchvision's ResNet-50 on uint8 images."""
    from torchvision.models import resnet50

    def loss_of(batch: Any) -> torch.Tensor:
        pixels = batch[0].to(torch.bfloat16, memory_format=torch.channels_last).div_(255)
        return functional.cross_entropy(model(pixels), batch[1])

    model = resnet50().to(memory_format=torch.channels_last)
    data = Repeated(photos(), size * 70)
    return Job(lambda: DataLoader(data, size, **WORKERS), trainer(model, loss_of), side_stream=True)


def _pad_text(texts: list[torch.Tensor]) -> Any:
    from transformers import BatchEncoding

    ids = nn.utils.rnn.pad_sequence(texts, batch_first=True)
    labels = torch.stack([text[0] % 2 for text in texts])
    return BatchEncoding({"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels})


def text(size: int = 32) -> Job:
    """Hugging Face's BERT of six layers, on sentences that are padded batch by batch."""
    from transformers import BertConfig, BertForSequenceClassification

    # Few lengths recur, as with `pad_to_multiple_of`, so attention kernels are chosen once.
    draw = random.Random(0)
    texts = [torch.randint(1, 30_000, (32 * draw.randint(1, 8),)) for _ in range(999)]
    model = BertForSequenceClassification(BertConfig(num_hidden_layers=6))
    step = trainer(model, lambda batch: model(**batch).loss)
    data = Repeated(texts, size * 90)
    return Job(lambda: DataLoader(data, size, collate_fn=_pad_text, **WORKERS), step)


def _unzip(samples: list[Any]) -> Any:
    return tuple(zip(*samples, strict=True))


def detector(size: int = 4) -> Job:
    """torchvision's RetinaNet on images of different sizes."""
    from torchvision.models.detection import retinanet_resnet50_fpn

    def scene(index: int) -> Any:
        boxes = torch.rand(5 + index, 4) * 200
        boxes[:, 2:] += boxes[:, :2] + 8
        target = {"boxes": boxes, "labels": torch.randint(10, (len(boxes),))}
        return torch.rand(3, 480 + 8 * (index % 4), 640), target

    model = retinanet_resnet50_fpn(weights_backbone=None, num_classes=10, min_size=480)
    step = trainer(model, lambda batch: torch.stack(list(model(*batch).values())).sum())
    data = Repeated([scene(index) for index in range(16)], size * 48)
    return Job(lambda: DataLoader(data, size, collate_fn=_unzip, **WORKERS), step)


def _perceptron() -> Step:
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    return trainer(model, lambda batch: functional.cross_entropy(model(batch[0]), batch[1]))


def tiny(size: int = 256) -> Job:
    """A perceptron on a list of batches."""
    batches = [(torch.rand(size, 64), torch.randint(10, (size,))) for _ in range(600)]
    return Job(lambda: batches, _perceptron())


def table(size: int = 1024) -> Job:
    """The perceptron on the shuffled rows of a TensorDataset."""
    rows = TensorDataset(torch.rand(size * 150, 64), torch.randint(10, (size * 150,)))
    return Job(lambda: DataLoader(rows, size, shuffle=True, pin_memory=True), _perceptron())


#: Each job's function takes the batch size.
JOBS: dict[str, Callable[..., Job]] = {
    job.__name__: job for job in (graphs, volumes, images, text, detector, tiny, table)
}
