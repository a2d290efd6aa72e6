"""`packed_collate` stands in for the function that it wraps."""

import copy

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from mtc_loader import _compat, packed_collate


class Collator:
    def __call__(self, samples):
        return samples

    def __deepcopy__(self, memo):
        return Collator()


@pytest.mark.parametrize(
    ("function", "name"),
    [(default_collate, "note"), (Collator().__call__, "note"), (Collator(), "__name__")],
    ids=["PyTorch's", "method", "special name"],
)
def test_it_keeps_an_attribute_that_is_not_for_the_function(function, name):
    packed = packed_collate(function)
    setattr(packed, name, "ours")
    assert (getattr(packed, name), getattr(function, name, None)) == ("ours", None)
    delattr(packed, name)
    assert not hasattr(packed, name)


def test_a_deep_copy_still_packs():
    packed = packed_collate(Collator())
    assert type(copy.deepcopy(packed)) is type(packed)


def test_it_refuses_what_cannot_be_called():
    with pytest.raises(TypeError, match="must be callable"):
        packed_collate("default")


def test_it_packs_without_a_segment_though_the_trainer_has_called_it():
    packed = packed_collate()
    packed([1])
    loader = DataLoader([torch.ones(3)], num_workers=1, collate_fn=packed)
    loader.worker_init_fn = lambda _: setattr(torch.UntypedStorage, "_new_shared", None)
    (batch,) = loader
    assert (batch.tolist(), batch.is_shared()) == ([[1] * 3], False)


def test_a_worker_takes_its_queue_over_once(monkeypatch):
    looks, look = [], _compat.dataloader.own_worker_arguments
    monkeypatch.setattr(
        _compat.dataloader, "own_worker_arguments", lambda: looks.append(1) or look()
    )
    packed = packed_collate(lambda _: len(looks))
    assert list(DataLoader(range(3), num_workers=1, collate_fn=packed)) == [1] * 3
