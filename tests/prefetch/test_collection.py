"""What the plain loop leaves to the garbage collector is collected beside a prefetcher too."""

import gc
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import MIB, eventually, readers
from torch.utils.data import DataLoader

from mtc_loader import Prefetcher

every_reading = pytest.mark.parametrize(
    "options",
    [{}, {"continues": True}, {"depth": 3, "background": False}, {"background": True}],
    ids=str,
)


def assert_collected(reference):
    # A collection that has begun on the reader's thread makes ours return at once.
    eventually(lambda: gc.collect() >= 0 and reference() is None and not readers())


class Trainer:
    """It keeps its iterator, which refers back to it in one of several ways."""

    def __init__(self, way, device, options):
        sources = {
            "generator": self.forever,
            "transform": lambda: DataLoader(range(99), num_workers=1),
            "object": lambda: [{"x": torch.ones(1), "owner": self}] * 20,
            "key": lambda: [{self: torch.ones(MIB)}] * 20,
            "state": lambda: self,
        }
        transform = self.augment if way == "transform" else None
        self.batches = iter(Prefetcher(sources[way](), device, transform=transform, **options))

    def forever(self):
        while True:
            yield torch.ones(2)

    __iter__ = forever

    def state_dict(self):
        return {}

    def augment(self, batch):
        return batch


@every_reading
@pytest.mark.parametrize("way", ["generator", "transform", "object", "key", "state"])
def test_a_trainer_that_keeps_its_iterator_is_collected(device, way, options):
    trainer = Trainer(way, device, options)
    for _ in range(4):
        next(trainer.batches)
    gc.collect()
    next(trainer.batches)  # The collector has taken nothing that is still in use.
    reference = weakref.ref(trainer)
    del trainer
    assert_collected(reference)


@every_reading
def test_an_error_that_nobody_saw_does_not_keep_the_callers_variables(options):
    def train():
        model = torch.nn.Linear(2, 2)
        batches = iter(Prefetcher(map(lambda x: 1 / (1 - x), range(9)), "cpu", **options))  # noqa: C417
        next(batches)
        return weakref.ref(model)

    assert_collected(train())


def test_a_break_frees_the_sources_iterator_without_the_collector(device):
    class Source:
        def __iter__(self):
            try:
                yield from range(9)
            finally:
                ended.append(True)

    ended, prefetcher = [], Prefetcher(Source(), device)
    gc.disable()
    try:
        next(iter(prefetcher))
        assert ended
    finally:
        gc.enable()


def test_an_unseen_error_that_the_user_holds_keeps_its_traceback():
    def download():
        raise OSError

    with ThreadPoolExecutor() as pool:
        shard = pool.submit(download)
    source = (shard.result() if index else 0 for index in range(2))
    next(iter(Prefetcher(source, "cpu", depth=2, background=False, continues=False)))
    assert traceback.extract_tb(shard.exception().__traceback__)[-1].name == "download"
