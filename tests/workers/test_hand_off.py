"""Which batches take the one-block hand-off from workers, and what the others get instead."""

import copy
import gc
import pickle
import warnings

import numpy as np
import pytest
import torch
from support import assert_same, library, numbered, numbers, worker_loader
from torch.utils.data import DataLoader, TensorDataset

from mtc_loader import _C, Prefetcher, packed_collate
from mtc_loader._options import Options, check
from mtc_loader._prefetch.source import Source
from mtc_loader._workers import Channel
from mtc_loader._workers.pickling import dumps


def test_a_plain_loop_after_one_on_the_same_thread_gets_ordinary_batches():
    loader = worker_loader(numbered(3), persistent_workers=True)
    assert numbers(Prefetcher(loader, "cpu", background=False)) == numbers(loader) == [0, 1, 2]


def test_workers_that_pack_with_other_options_do_not_overrule_the_prefetchers():
    batch = {"x": torch.ones(1), "kept": np.ones(2)}
    loader = worker_loader([batch], persistent_workers=True)
    list(Prefetcher(loader, "cpu"))
    assert_same(list(Prefetcher(loader, "cpu", exclude=["kept"])), [batch])


def test_with_packing_turned_off_no_batch_is_taken_from_a_slot_or_missed_there():
    loader = worker_loader(numbered(2), persistent_workers=True)
    list(Prefetcher(loader, "cpu"))
    prefetcher = Prefetcher(loader, "cpu", pack_in_workers=False)
    assert numbers(prefetcher) == [0, 1]
    assert (prefetcher.stats().worker_batches, prefetcher.stats().plain_routes) == (0, ())


@pytest.mark.parametrize("kind", ["list", "loader in nodes", "threads in nodes"])
def test_a_source_without_worker_processes_is_not_told_of_packing(kind):
    source = numbered(2)
    if kind != "list":
        nodes = library("torchdata.nodes")
        node = nodes.IterableWrapper(DataLoader(source) if kind == "loader in nodes" else source)
        source = nodes.Loader(nodes.ParallelMapper(node, torch.clone, 1, method="thread"))
    prefetcher = Prefetcher(source, "cpu")
    assert (numbers(prefetcher), prefetcher.stats().plain_routes) == ([0, 1], ())


@pytest.mark.parametrize(("workers", "most"), [(0, 2), (1, 1)])
def test_packing_is_not_set_up_again_for_each_batch(monkeypatch, workers, most):
    calls, packing = [], Source.packing
    monkeypatch.setattr(Source, "packing", lambda source: calls.append(1) or packing(source))
    list(Prefetcher(worker_loader(numbered(9), workers), "cpu"))
    assert len(calls) <= most


@pytest.mark.parametrize("workers", [0, 1])
def test_a_device_that_the_engine_does_not_serve_gets_slots_and_tables_as_tensors(workers):
    loader = DataLoader(TensorDataset(torch.ones(2, 3)), 2, num_workers=workers)
    ((batch,),) = Prefetcher(loader, "meta")
    assert (batch.device.type, batch.shape) == ("meta", (2, 3))


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_a_pinning_loaders_batches_are_pinned_exactly_where_there_is_a_gpu():
    (batch,) = Prefetcher(worker_loader(numbered(1), pin_memory=True), "cpu")
    assert (batch.item(), batch.is_pinned()) == (0, torch.cuda.is_available())


def test_workers_that_a_stateful_loader_starts_for_its_state_pack():
    cls = library("torchdata.stateful_dataloader").StatefulDataLoader
    prefetcher = Prefetcher(cls(range(2), num_workers=1), "cpu")
    prefetcher.state_dict()
    assert (numbers(prefetcher), prefetcher.stats().worker_batches) == ([0, 1], 2)


def test_the_slots_of_persistent_workers_are_counted_in_later_epochs():
    prefetcher = Prefetcher(worker_loader(numbered(2), persistent_workers=True), "cpu")
    for _ in range(2):
        list(prefetcher)
        assert prefetcher.stats().slot_bytes > 0


def test_close_lets_go_of_the_channel(monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda _: "closing")
    with Prefetcher(worker_loader(numbered(1)), "cpu") as prefetcher:
        list(prefetcher)
        assert Channel.find("closing")
    gc.collect()
    with pytest.raises(RuntimeError, match="outlived the loader"):
        Channel.find("closing")


def test_a_copy_of_a_channel_is_a_new_one():
    channel = Channel(check(Options, {}))
    assert copy.deepcopy(channel).token != channel.token


@pytest.mark.parametrize(
    "make",
    [
        lambda: Prefetcher(DataLoader(range(2), num_workers=1), "cpu"),
        lambda: DataLoader(range(2), num_workers=1, collate_fn=packed_collate()),
    ],
    ids=["prefetcher", "packed_collate"],
)
def test_without_a_file_for_slots_batches_are_right_with_one_warning(monkeypatch, make):
    def refuse():
        raise OSError("not supported")

    monkeypatch.setattr("mtc_loader._C.SlotFile.create", refuse)
    monkeypatch.setattr("mtc_loader._workers.collate._ResultPacker", None)
    monkeypatch.setattr("mtc_loader._workers.launching._Launcher", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        source = make()
        assert numbers(source) == numbers(source) == [0, 1]
    assert sum("slower way" in str(warning.message) for warning in caught) == 1


def test_a_loader_whose_worker_loop_is_unknown_is_left_as_it_is(take_away):
    take_away("_worker_loop")
    prefetcher = Prefetcher(worker_loader(numbered(1)), "cpu")
    assert (numbers(prefetcher), prefetcher.stats().worker_batches) == ([0], 0)


def test_a_batch_that_the_worker_cannot_walk_goes_the_ordinary_way():
    cycle = [torch.ones(1)]
    cycle.append(cycle)
    (batch,) = DataLoader([0], num_workers=1, collate_fn=packed_collate(lambda _: cycle))
    assert batch[1] is batch


class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore")
def test_unusual_tensors_beside_the_block_arrive_as_from_the_plain_loader():
    def batch_of(_):
        z = torch.ones(2, dtype=torch.complex64)
        odd = torch.empty(0).set_(torch.zeros(6, dtype=torch.uint8).untyped_storage(), 0, (1,))
        kept = {
            "subclass": torch.ones(2).as_subclass(Tagged),
            "meta": torch.ones(2, device="meta"),
            "sparse": torch.eye(2).to_sparse(),
            "nested": torch.nested.nested_tensor([torch.ones(2), torch.ones(1)]),
            "gradient": torch.ones(2, requires_grad=True),
            "conjugate": z.clone().conj(),
            "negative": z.clone().conj().imag,
            "odd storage": odd,
            "shared": torch.ones(2).share_memory_(),
        }
        return {"x": torch.ones(1), "kept": kept}

    def facts_of(tensor):
        is_shared = tensor.layout == torch.strided and tensor.is_shared()
        return type(tensor), repr(tensor), is_shared

    loader = DataLoader([0], num_workers=1, collate_fn=batch_of)
    prefetcher = Prefetcher(loader, "cpu", exclude=["kept"])
    (ours,), (plain,) = prefetcher, loader
    assert prefetcher.stats().worker_batches == 1
    for name, tensor in plain["kept"].items():
        assert facts_of(ours["kept"][name]) == facts_of(tensor), name


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_tensor_is_left_to_pytorchs_pickling():
    quantized = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
    assert dumps([quantized]).count(b"mtc_loader") == 0


def test_views_that_go_by_value_keep_their_strides_and_share_their_memory():
    base = torch.arange(12).view(3, 4)
    views = [
        base,
        base.t()[1:],
        base[2, 1],
        base[:1].expand(5, 4),
        base.view(torch.int16),
        base[3:],
    ]
    received = pickle.loads(dumps(views))
    assert_same(received, views)
    assert [view.stride() for view in received] == [view.stride() for view in views]
    assert len({view.untyped_storage().data_ptr() for view in received}) == 1


def test_a_view_past_the_end_of_received_memory_is_refused():
    with pytest.raises(ValueError, match="past the end"):
        _C.ReceivedMemory(bytes(16)).view(torch.float32, 1, [4], [1])
