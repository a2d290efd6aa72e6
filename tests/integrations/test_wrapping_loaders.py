"""Loaders that wrap or extend a DataLoader get the one-block hand-off, and the same batches."""

import itertools

import pytest
import torch
from support import assert_same, by_to, library
from torch.utils.data import DataLoader

from mtc_loader import Prefetcher, packed_collate

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
ROWS = torch.arange(48.0).view(16, 3)


def run(make, device, epochs=2):
    """Compares with the plain source, and returns the statistics."""
    plain = make()
    with Prefetcher(make(), device) as ours:
        for _ in range(epochs):
            assert_same(list(ours), by_to(list(plain), device))
        return ours.stats()


def note_sharing(batch):
    """A batch that came the ordinary way is in a shared-memory segment of its own."""
    return batch, batch.is_shared()


def assert_came_as_blocks(source, device):
    results = list(Prefetcher(source, device))
    assert_same(torch.cat([batch for batch, _ in results]), ROWS.to(device))
    assert not any(is_shared for _, is_shared in results)
    assert all(is_shared for _, is_shared in source)


@pytest.mark.parametrize("epoch", [None, 11])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_web_loader_is_uploaded_from_the_slots(device, epoch, persistent):
    def make():
        options = {"num_workers": 2, "persistent_workers": persistent}
        loader = library("webdataset").WebLoader(ROWS, batch_size=2, **options)
        return loader.with_epoch(epoch) if epoch else loader

    stats = run(make, device)
    assert stats.worker_batches == stats.batches == 2 * (epoch or 8)


def test_a_web_loaders_later_stages_see_ordinary_batches(device):
    loader = library("webdataset").WebLoader(ROWS, batch_size=2, num_workers=1)
    assert_came_as_blocks(loader.map(note_sharing), device)
    prefetcher = Prefetcher(loader, device)
    loader.append(lambda batches: (batch + 1 for batch in batches))
    assert_same(torch.cat(list(prefetcher)), ROWS.to(device) + 1)
    assert "WebLoader: Most batches" in str(prefetcher.stats())


def timm_loader(**options):
    return library("timm.data.loader").MultiEpochsDataLoader(ROWS, 2, num_workers=2, **options)


def test_timms_loader_is_uploaded_from_the_slots_and_works_unwrapped_afterwards(device):
    loader = timm_loader(prefetch_factor=4)
    if loader.iterator is not None:
        pytest.skip("this version of timm starts its workers as the loader is made")
    for _ in range(4):
        with Prefetcher(loader, device) as prefetcher:
            assert_same(torch.cat(list(prefetcher)), ROWS.to(device))
            assert prefetcher.stats().worker_batches > 0
        assert_same(torch.cat(list(loader)), ROWS)


def test_workers_that_started_earlier_are_told_of_packed_collate_which_packs(device):
    for collate in (None, packed_collate()):
        loader = timm_loader(collate_fn=collate)
        list(loader)
        prefetcher = Prefetcher(loader, device)
        assert_same(torch.cat(list(prefetcher)), ROWS.to(device))
        assert ("packed_collate" in str(prefetcher.stats())) == (collate is None)
    # The first loop may have received a few of the second's batches, out of order.
    assert prefetcher.stats().worker_batches > 4


def test_monais_loader_is_uploaded_from_the_slots(device):
    data = library("monai.data")
    samples = [{"image": data.MetaTensor(row)} for row in ROWS]
    prefetcher = Prefetcher(data.DataLoader(samples, batch_size=2, num_workers=1), device)
    assert_same(torch.cat([batch["image"].as_tensor() for batch in prefetcher]), ROWS.to(device))
    assert (prefetcher.stats().worker_batches, prefetcher.stats().own_to_leaves) == (8, 0)


def test_monais_collated_metadata_comes_from_a_worker_by_value(device):
    data = library("monai.data")
    samples = [data.MetaTensor(row, affine=torch.eye(4) * k) for k, row in enumerate(ROWS, 1)]
    loader = data.DataLoader(samples, batch_size=2, num_workers=1)
    affines = [batch.affine for batch in Prefetcher(loader, device)]
    assert_same(affines, [batch.affine for batch in loader])
    assert not any(affine.is_shared() for affine in affines)


def test_a_loader_of_nodes_around_a_data_loader_is_uploaded_from_the_slots_and_resumes(device):
    nodes = library("torchdata.nodes")

    def make():
        return nodes.Loader(nodes.IterableWrapper(DataLoader(ROWS, 2, num_workers=2)))

    assert run(make, device).worker_batches == 16
    first, second = Prefetcher(make(), device), Prefetcher(make(), device)
    seen = list(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert_same(torch.cat([*seen, *second]), ROWS.to(device))


@pytest.mark.parametrize("workers", ["DataLoader", "ParallelMapper", "prebatch"])
def test_later_nodes_see_ordinary_batches(device, workers):
    nodes = library("torchdata.nodes")
    if workers == "DataLoader":
        node = nodes.IterableWrapper(DataLoader(ROWS, 2, num_workers=1))
    else:
        prebatch = 2 if workers == "prebatch" else None
        pairs = nodes.IterableWrapper(range(0, 16, 2))
        node = nodes.ParallelMapper(pairs, two_rows, 2, method="process", prebatch=prebatch)
    assert_came_as_blocks(nodes.Loader(nodes.Mapper(node, note_sharing)), device)


def two_rows(first):
    return ROWS[first : first + 2].clone()


@pytest.fixture
def litdata_loader(tmp_path):
    litdata = library("litdata")
    cache = library("litdata.streaming").Cache(str(tmp_path), chunk_size=4)
    for index, row in enumerate(ROWS):
        cache[index] = row
    cache.done()
    cache.merge()

    def make(workers=1, shuffle=False):
        dataset = litdata.StreamingDataset(str(tmp_path), shuffle=shuffle)
        return litdata.StreamingDataLoader(dataset, batch_size=2, num_workers=workers)

    return make


def test_litdatas_loader_gets_its_batches_as_blocks(device, litdata_loader):
    assert run(litdata_loader, device).slot_bytes > 0


@pytest.mark.parametrize("workers", [0, 2])
def test_litdatas_loader_resumes_a_later_epoch_in_its_own_order(litdata_loader, workers):
    def resumed(wrap):
        first, second = (wrap(litdata_loader(workers, shuffle=True)) for _ in range(2))
        seen = [*first, *itertools.islice(first, 3)]
        second.load_state_dict(first.state_dict())
        return [*seen, *second, *second]

    assert_same(resumed(lambda loader: Prefetcher(loader, "cpu")), resumed(lambda loader: loader))


@pytest.mark.parametrize("kind", ["WebLoader", "nodes"])
def test_a_generator_behind_a_wrapping_loader_shuffles_as_it_does_alone(kind):
    def epochs(wrap):
        options = {"batch_size": 3, "shuffle": True, "generator": torch.Generator().manual_seed(0)}
        if kind == "WebLoader":
            loader = wrap(library("webdataset").WebLoader(ROWS, **options))
        else:
            nodes = library("torchdata.nodes")
            loader = wrap(nodes.Loader(nodes.IterableWrapper(DataLoader(ROWS, **options))))
        seen = []
        for count in range(1, 8):
            batches = iter(loader)
            seen += itertools.islice(batches, count)
            del batches
        return seen

    ours = epochs(lambda loader: Prefetcher(loader, "cpu", depth=3, continues=False))
    assert_same(ours, epochs(lambda loader: loader))


def test_the_default_device_is_the_one_that_a_framework_chose():
    prepare = library("accelerate.data_loader").prepare_data_loader
    loader = prepare(DataLoader(ROWS, 2), torch.device("meta"), put_on_device=True)
    assert next(iter(Prefetcher(loader))).is_meta
    assert next(iter(Prefetcher(loader, "cpu"))).is_cpu
