"""With any private name of another library taken away, batches are right by a plainer route."""

import gc
import itertools
import sys
from collections import namedtuple

import pytest
import torch
from recorder import QUIET, recorder_class, shuffled
from support import assert_same, by_to, library, numbers, readers, stall
from torch.utils.data import DataLoader, TensorDataset

from mtc_loader import Prefetcher, _compat, enforce_contiguity, load, packed_collate, start_copy

SAMPLES = [{"image": torch.rand(300, 300), "label": index} for index in range(6)]
NEEDED_HOOKS = [
    "_combined_loader",
    "_call_batch_hook",
    "_apply_batch_transfer_handler",
    "_load_combined_loader_states",
]


@pytest.mark.parametrize(
    ("name", "still_packs"),
    [
        ("_utils", False),
        ("_worker_loop", False),
        ("_MultiProcessingDataLoaderIter", False),
        ("_workers", False),
        ("_BaseDataLoaderIter", False),
        ("_next_data", False),
        ("_process_data", False),
        ("default_collate_fn_map", True),
        ("collate_tensor_fn", True),
    ],
)
@pytest.mark.parametrize("persistent", [False, True])
def test_a_loader_with_workers(device, take_away, name, still_packs, persistent):
    loader = DataLoader(SAMPLES, 2, num_workers=1, persistent_workers=persistent)
    expected = by_to(list(DataLoader(SAMPLES, 2)), device)
    # The workers are forked, so they miss the name too, but their look-ups are not counted.
    _compat.dataloader.collation()
    take_away(name)
    prefetcher = Prefetcher(loader, device)
    assert_same(list(itertools.islice(prefetcher, 1)), expected[:1])
    assert readers() == []
    assert_same(list(prefetcher), expected)
    stats = prefetcher.stats()
    assert stats.worker_batches == stats.batches * still_packs
    assert ("not uploaded from the workers' memory" in str(stats)) != still_packs


def test_a_stateful_loader(take_away):
    cls = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    take_away("_StatefulMultiProcessingDataLoaderIter")
    prefetcher = Prefetcher(cls(range(3), num_workers=1), "cpu")
    assert (numbers(prefetcher), prefetcher.stats().worker_batches) == ([0, 1, 2], 0)


@pytest.mark.parametrize("name", ["_target", "_args", "_worker_loop"])
def test_packed_collate(take_away, name):
    _compat.dataloader.own_worker_arguments()
    take_away(name)
    (batch,) = DataLoader([1, 2], 2, num_workers=1, collate_fn=packed_collate())
    assert (batch.tolist(), batch.is_shared()) == ([1, 2], True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["_pin_memory", "pin_memory", "_SingleProcessDataLoaderIter"])
def test_a_pinning_loader_without_workers(take_away, name):
    take_away(name)
    loader = DataLoader(SAMPLES, 2, pin_memory=True)
    assert_same(list(Prefetcher(loader, "cuda")), by_to(list(loader), "cuda"))


@pytest.mark.parametrize(
    "name",
    [
        "_dataset_fetcher",
        "_MapDatasetFetcher",
        "fetch",
        "dataset",
        "collate_fn",
        "auto_collation",
        "_sampler_iter",
        "_index_sampler",
        "_next_index",
        "_next_data",
        "default_collate_fn_map",
    ],
)
def test_a_table(device, take_away, name):
    take_away(name)
    loader = DataLoader(TensorDataset(torch.rand(17, 3)), 2)
    assert_same(list(Prefetcher(loader, device)), by_to(list(loader), device))


@pytest.mark.parametrize("name", ["_it", "_ParallelMapperImpl", "_mp_context", "_apply_udf"])
def test_a_parallel_mapper(take_away, name):
    nodes = library("torchdata.nodes")
    mapper = nodes.ParallelMapper(
        nodes.IterableWrapper(range(3)), torch.tensor, 1, method="process"
    )
    take_away(name)
    assert numbers(Prefetcher(nodes.Loader(mapper), "cpu")) == [0, 1, 2]


@pytest.mark.parametrize("name", ["_T_index", "__tensor_flatten__"])
def test_a_graph_index(device, take_away, name):
    edges = library("torch_geometric").EdgeIndex([[0, 1, 1], [1, 0, 2]], sort_order="row")
    take_away(name)
    prefetcher = Prefetcher([edges.fill_cache_()], device)
    (result,) = prefetcher
    assert_same(vars(result), vars(edges.to(device, copy=True)))
    assert prefetcher.stats().own_to_leaves == 1


def test_the_benchmarks_buffer(take_away):
    take_away("_new_shared")
    assert _compat.tensors.shared_bytes(5).shape == (5,)


def test_containers_without_pytree(device, take_away, monkeypatch):
    take_away("_pytree")
    monkeypatch.setattr("mtc_loader._contiguity.fixing._PYTREE_NODES", {})
    pair = namedtuple("Pair", "a b")(torch.ones(2, 3).t(), {"c": [torch.ones(2)]})
    assert_same(start_copy(pair, device).get(), type(pair)(*by_to(list(pair), device)))
    check = torch.compile(enforce_contiguity(lambda x: x.a), backend="eager", fullgraph=True)
    assert check(pair).is_contiguous()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["_indices", "_values"])
def test_a_sparse_tensor_that_is_used_on_another_stream(take_away, name):
    take_away(name)
    handle = start_copy(torch.eye(3).to_sparse(), "cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        assert handle.get().to_dense().tolist() == torch.eye(3).tolist()
        stalled = stall()
    del handle
    assert stalled.query()


@pytest.mark.gpu
def test_the_gpu_can_be_kept_busy(take_away):
    take_away("_sleep")
    _compat.tensors.keep_gpu_busy(1)
    torch.cuda.synchronize()
    _compat.tensors.keep_gpu_busy(2_000_000_000)
    assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("name", ["_load", "PyTorchFileReader", "_weights_only_unpickler"])
def test_a_checkpoint(device, take_away, tmp_path, name):
    take_away(name)
    torch.save(SAMPLES, tmp_path / "file")
    assert_same(load(tmp_path / "file", device), by_to(SAMPLES, device))


@pytest.mark.parametrize("name", ["_FabricDataLoader", "_dataloader", "_device"])
def test_fabrics_loader(take_away, name):
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu")
    take_away(name)
    ours = Prefetcher(fabric.setup_dataloaders(shuffled()), "cpu")
    assert_same(list(ours), list(fabric.setup_dataloaders(shuffled())))


def seen_in_fit(wrap=lambda loader: loader, callbacks=()):
    model = recorder_class()()
    trainer = pytest.importorskip("lightning").Trainer(
        accelerator="cpu", max_epochs=2, limit_train_batches=4, callbacks=list(callbacks), **QUIET
    )
    validation = sys.modules["lightning.pytorch.utilities"].CombinedLoader(
        [shuffled(4, num_workers=1)]
    )
    trainer.fit(model, wrap(shuffled(num_workers=1)), validation)
    return model.seen


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NEEDED_HOOKS)
def test_the_callback(take_away, recwarn, name):
    callback = pytest.importorskip("mtc_loader.lightning").PrefetchCallback()
    take_away(name)
    assert seen_in_fit(callbacks=[callback]) == seen_in_fit()
    assert any("stands aside" in str(warning.message) for warning in recwarn)


@pytest.mark.filterwarnings("ignore")
def test_the_loggers_step(take_away):
    trainer = pytest.importorskip("lightning").Trainer(accelerator="cpu", **QUIET)
    trainer.fit_loop.epoch_loop._batches_that_stepped = 5
    assert _compat.lightning.logging_step(trainer) == 5
    take_away("_batches_that_stepped")
    assert _compat.lightning.logging_step(trainer) == trainer.global_step == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        "_check_dataloader_iterable",
        "_prepare_dataloader",
        "_update_dataloader",
        "_requires_distributed_sampler",
    ],
)
def test_a_prefetcher_passed_straight_to_fit(take_away, name):
    pytest.importorskip("lightning")
    gc.collect()  # An earlier prefetcher may still hold the patches.
    take_away(name)
    assert seen_in_fit(lambda loader: Prefetcher(loader, "cpu")) == seen_in_fit()
