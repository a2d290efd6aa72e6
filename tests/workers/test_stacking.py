"""A worker stacks straight into its slot, and no code of the user's sees the unfilled stack."""

import collections
import contextlib
import itertools
import multiprocessing
import threading

import numpy as np
import pytest
import torch
from support import assert_same, by_to, library
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from mtc_loader import Prefetcher, packed_collate
from mtc_loader._workers import stacking

IMAGE = (300, 300)


@pytest.fixture
def fills(monkeypatch):
    """Counts the stacks that forked workers make straight in a slot."""
    count, fill = torch.zeros((), dtype=torch.int64).share_memory_(), stacking.Holes.fill

    def counting(holes, places):
        count.add_(sum(place is not None for place in places))
        fill(holes, places)

    monkeypatch.setattr(stacking.Holes, "fill", counting)
    return count


def assert_equals_plain(samples, device="cpu"):
    loader = DataLoader(samples, 2, num_workers=1, multiprocessing_context="fork")
    assert_same(list(Prefetcher(loader, device)), by_to(list(loader), device))


def test_large_stacks_are_made_in_the_slot(device, fills):
    samples = [(torch.rand(IMAGE), {"a": np.random.rand(*IMAGE)}, torch.rand(3)) for _ in range(6)]
    assert_equals_plain(samples, device)
    assert fills == 3 * 2


def test_no_stack_is_a_shared_memory_segment():
    loader = DataLoader([{"kept": torch.ones(3), "x": 1}] * 2, 2, num_workers=1)
    loader.worker_init_fn = lambda _: setattr(torch.UntypedStorage, "_new_shared", None)
    (batch,) = Prefetcher(loader, "cpu")
    assert batch["kept"].tolist() == [[1] * 3] * 2


def scale_arrays(arrays, *, collate_fn_map):
    return collate([torch.from_numpy(a) for a in arrays], collate_fn_map=collate_fn_map) / 255


def scale_by_default(arrays, *, collate_fn_map):
    return default_collate([torch.from_numpy(a) for a in arrays]) / 255


def scale_dicts(samples, *, collate_fn_map):
    return {"x": collate([sample["x"] for sample in samples], collate_fn_map=collate_fn_map) / 255}


def scale_tensors(samples, *, collate_fn_map):
    return torch.stack(samples) / 255


@pytest.mark.parametrize(
    ("key", "handler"),
    [
        (np.ndarray, scale_arrays),
        (np.ndarray, scale_by_default),
        ((set, dict), scale_dicts),
        (torch.Tensor, scale_tensors),
    ],
)
def test_a_users_handler_sees_values(monkeypatch, fills, key, handler):
    monkeypatch.setitem(default_collate_fn_map, key, handler)
    assert_equals_plain([{"x": np.random.rand(*IMAGE)} for _ in range(4)])
    assert fills == 0


def test_a_handler_for_another_type_costs_nothing(monkeypatch, fills):
    monkeypatch.setitem(default_collate_fn_map, set, scale_dicts)
    assert_equals_plain([torch.rand(IMAGE)] * 2)
    assert fills == 1


class Scaling(dict):
    def update(self, items):
        super().update({key: value * 2 for key, value in items.items()})


def test_a_container_of_the_users_sees_values(fills):
    loader = DataLoader([Scaling(x=torch.ones(IMAGE))] * 2, 2, num_workers=1)
    (batch,) = Prefetcher(loader, "cpu")
    assert (batch["x"].unique().tolist(), fills) == ([2], 0)


def test_samples_of_mixed_dtypes_stack_as_in_the_plain_loader(fills):
    assert_equals_plain([torch.rand(IMAGE), torch.rand(IMAGE).double()])
    assert fills == 0


def test_another_thread_of_a_worker_collates_too():
    class Mixer(IterableDataset):
        def __iter__(self):
            wrong = []

            def side_job():
                for value in itertools.count(1):
                    stack = default_collate([torch.full((40_000,), value)] * 2)
                    wrong.extend([value] * bool((stack != value).any()))

            threading.Thread(target=side_job, daemon=True).start()
            for _ in range(400):
                yield {"x": torch.ones(50_000), "y": torch.ones(50_000), "wrong": len(wrong)}

    for batch in Prefetcher(DataLoader(Mixer(), 2, num_workers=1), "cpu"):
        assert batch["wrong"].max() == 0
        assert batch["x"].min() == batch["y"].min() == 1


def test_a_batch_that_gets_no_slot_has_its_stacks_filled(monkeypatch):
    def refuse(*_):
        raise OSError("no memory")

    monkeypatch.setattr("mtc_loader._C.SlotFile.pack", refuse)
    with pytest.warns(RuntimeWarning, match="slower way"):
        assert_equals_plain([torch.rand(IMAGE) for _ in range(4)])


def test_a_numpy_scalar_in_the_sample_costs_nothing(fills):
    assert_equals_plain([(torch.rand(IMAGE), np.float32(1))] * 2)
    assert fills == 1


def test_a_loader_with_packed_collate_stacks_in_the_slot_too(fills):
    loader = DataLoader([torch.ones(IMAGE)] * 2, 2, num_workers=1, collate_fn=packed_collate())
    assert_same(list(Prefetcher(loader, "cpu")), [torch.ones(2, *IMAGE)])
    assert fills == 1


def test_samples_may_come_in_a_sequence_that_has_no_slices():
    class Queued(list):
        def __getitems__(self, indices):
            return collections.deque(self[index] for index in indices)

    assert_equals_plain(Queued([(torch.rand(IMAGE),)] * 2))


class Tagged(torch.Tensor):
    pass


UNUSUAL = {
    "subclass": lambda x: [x.as_subclass(Tagged)] * 2,
    "later subclass": lambda x: [x, x.as_subclass(Tagged)],
    "meta": lambda x: [x.to("meta")] * 2,
    "sparse": lambda x: [x.to_sparse()] * 2,
    "nested": lambda x: [torch.nested.nested_tensor([x])] * 2,
    "quantized": lambda x: [torch.quantize_per_tensor(x, 0.5, 0, torch.qint32)] * 2,
    "gradient": lambda x: [x, x.clone().requires_grad_()],
    "shape": lambda x: [x, x[1:]],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", UNUSUAL)
def test_the_stack_of_unusual_samples_is_never_put_off(case):
    samples, holes = UNUSUAL[case](torch.ones(IMAGE)), stacking.Holes()
    with contextlib.suppress(RuntimeError):
        stacking.collate(default_collate, samples, holes)
    assert holes.tensors == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", ["subclass", "meta", "sparse", "nested", "quantized"])
def test_an_unusual_first_sample_is_left_to_pytorch(case):
    samples = UNUSUAL[case](torch.ones(2))
    assert stacking._stack(lambda _: "theirs", None, samples) == "theirs"


@pytest.mark.parametrize("return_type", ["Tensor", "TVTensor"])
@pytest.mark.parametrize("kind", ["Image", "Video", "Mask"])
def test_torchvisions_samples_are_stacked_in_the_slot_where_collating_drops_their_class(
    monkeypatch, kind, return_type
):
    tv_tensors = library("torchvision.tv_tensors")
    samples = [(getattr(tv_tensors, kind)(torch.rand(2, 3, 99, 99)), k) for k in range(4)]
    holes, add = multiprocessing.RawValue("i", 0), stacking.Holes.add
    monkeypatch.setattr(
        stacking.Holes, "add", lambda *arguments: setattr(holes, "value", 1) or add(*arguments)
    )
    loader = DataLoader(samples, 4, num_workers=1)
    with tv_tensors.set_return_type(return_type):
        assert_same(list(Prefetcher(loader, "cpu")), list(loader))
    assert holes.value == (return_type == "Tensor")
