"""Around a loader of Accelerate or Fabric, a prefetcher changes nothing but the speed."""

import inspect
import itertools
import types

import pytest
import torch
from support import Frames, assert_same, by_to, library, run_script
from torch.utils.data import DataLoader, Dataset, IterableDataset

from mtc_loader import Prefetcher

accelerate = library("accelerate")
# As a program has it, from before its first prefetcher.
skip_first_batches = accelerate.skip_first_batches

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("_new_accelerator")]


class Noisy(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index < 0:
            raise KeyError(index)
        return torch.rand(()) + index


class Counting(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(40.0))


def accelerator_for(device, **options):
    configuration = accelerate.DataLoaderConfiguration(**options)
    return accelerate.Accelerator(cpu=device.type == "cpu", dataloader_config=configuration)


def prepared(framework, device, loader):
    if framework == "Accelerate":
        return accelerator_for(device).prepare(loader)
    return library("lightning").Fabric(accelerator=device.type, devices=1).setup_dataloaders(loader)


@pytest.mark.parametrize("dataset", [Noisy(), Counting()], ids=["map", "stream"])
@pytest.mark.parametrize("dispatches", [False, True])
def test_skipping_keeps_the_epoch_the_end_and_the_options(device, dataset, dispatches):
    accelerator = accelerator_for(device, use_seedable_sampler=True, dispatch_batches=dispatches)

    def rest_of_epoch_3(wrap, finish):
        torch.manual_seed(0)
        loader = DataLoader(dataset, 4, isinstance(dataset, Noisy), num_workers=1)
        loader = wrap(accelerator.prepare(loader))
        loader.set_epoch(3)
        rest = skip_first_batches(dataloader=loader, num_batches=2)
        return [(finish(x), accelerator.gradient_state.end_of_dataloader) for x in rest], rest

    options = {"dtype": torch.double, "transform": torch.neg}
    options["out"] = torch.zeros(4, dtype=torch.double, device=device)
    ours, rest = rest_of_epoch_3(lambda x: Prefetcher(x, **options), torch.clone)
    assert_same(ours, rest_of_epoch_3(lambda x: x, lambda x: -x.double())[0])
    assert rest.stats().worker_batches >= len(ours) == 8


def test_skipping_works_as_before_for_other_loaders_and_keeps_a_subclass(device):
    class Named(Prefetcher):
        name = None

    accelerator, loader = accelerator_for(device), DataLoader(range(6), 2)
    named = Named(loader, device)
    named.name = "kept"
    rest = accelerator.skip_first_batches(named, 1)
    assert_same(list(rest), by_to(list(skip_first_batches(loader, 1)), device))
    assert (type(rest), rest.name, len(named)) == (Named, "kept", 3)
    assert list(inspect.signature(skip_first_batches).parameters) == ["dataloader", "num_batches"]


@pytest.mark.parametrize("framework", ["Accelerate", "Fabric"])
def test_the_default_device_is_the_one_that_they_chose(device, framework):
    loader = prepared(framework, device, DataLoader(range(2)))
    assert next(iter(Prefetcher(loader))).device == device


@pytest.mark.parametrize("options", [{"dispatch_batches": True}, {}])
def test_the_same_for_a_loader_that_has_no_device(device, options):
    accelerator = accelerator_for(device, **options)
    loader = accelerator.prepare_data_loader(DataLoader(range(2)), device_placement=bool(options))
    assert next(iter(Prefetcher(loader))).device == device


@pytest.mark.parametrize("framework", ["Accelerate", "Fabric"])
def test_a_dataset_and_a_step_that_both_draw_get_their_own_numbers(device, framework):
    def run(wrap):
        loader = wrap(prepared(framework, device, DataLoader(Noisy(), 8, shuffle=True)))
        torch.manual_seed(0)
        return [(batch, torch.rand(1)) for _ in range(2) for batch in loader]

    assert_same(run(Prefetcher), run(lambda loader: loader))


class Box:
    device = None

    def to(self, device):
        self.device = torch.device(device)
        return self


class Proxy:
    def __init__(self):
        self.to = Box().to


@pytest.mark.parametrize("framework", ["Accelerate", "Fabric"])
def test_all_that_they_move_is_moved(device, framework):
    def collate(_):
        inside = types.MappingProxyType({"deep": [Box()]})
        return [inside, Frames([Box()]), Proxy(), torch.nn.Linear(1, 1), b"ab"]

    def places(wrap):
        (batch,) = wrap(prepared(framework, device, DataLoader([0], collate_fn=collate)))
        moved = (batch[0]["deep"][0], batch[1][0], batch[2], batch[3].weight)
        return list(map(type, batch)), [
            getattr(x, "device", None) is not None and x.device.type for x in moved
        ]

    assert places(Prefetcher) == places(lambda loader: loader)


@pytest.mark.parametrize(
    ("persistent", "context"), [(False, "fork"), (True, "fork"), (True, "spawn")]
)
def test_a_stateful_loaders_workers_pack_although_they_have_started(device, persistent, context):
    library("torchdata")
    accelerator = accelerator_for(device, use_stateful_dataloader=True)

    def run(wrap, context):
        torch.manual_seed(0)
        options = {"persistent_workers": persistent, "multiprocessing_context": context}
        rows = DataLoader(torch.rand(40, 3), 2, True, num_workers=1, pin_memory=True, **options)
        loader = wrap(plain := accelerator.prepare(rows))
        seen, state = [], None
        for batch in itertools.chain(loader, loader):
            seen.append(batch)
            state = state or loader.state_dict()
        return [*seen, *plain], loader

    ours, prefetcher = run(Prefetcher, context)
    assert_same(ours, run(lambda loader: loader, "fork")[0])
    assert prefetcher.stats().worker_batches >= 40 - 2


def test_an_error_passes_from_workers_that_were_joined(device):
    cls = library("torchdata.stateful_dataloader").StatefulDataLoader
    loader = cls(Noisy(), sampler=[1, 2, 3, -1], num_workers=1, pin_memory=True)
    loader.state_dict()
    batches = iter(prefetcher := Prefetcher(loader, device))
    assert [int(next(batches)) for _ in range(3)] == [1, 2, 3]
    with pytest.raises(KeyError):
        next(batches)
    assert prefetcher.stats().worker_batches == 1


@pytest.mark.parametrize("name", ["_index_queues", "_process_data"])
def test_started_workers_without_a_private_name(take_away, name):
    loader = library("torchdata.stateful_dataloader").StatefulDataLoader(range(5), num_workers=1)
    loader.state_dict()
    take_away(name)
    prefetcher = Prefetcher(loader, "cpu")
    assert (list(map(int, prefetcher)), prefetcher.stats().worker_batches) == (list(range(5)), 0)


@pytest.mark.parametrize("saved", ["loader", "prefetcher", "prefetcher that reads ahead"])
def test_fabric_saves_and_loads_the_place_of_a_stateful_loader(device, tmp_path, saved):
    cls = library("torchdata.stateful_dataloader").StatefulDataLoader
    fabric = library("lightning").Fabric(accelerator=device.type, devices=1)

    def make():
        loader = fabric.setup_dataloaders(cls(range(8), num_workers=1))
        prefetcher = Prefetcher(loader, background=("ahead" in saved) or None)
        return prefetcher, {"data": loader if saved == "loader" else prefetcher}

    prefetcher, state = make()
    batches = iter(prefetcher)
    assert [int(next(batches)) for _ in range(2)] == [0, 1]
    fabric.save(tmp_path / "saved", state)
    prefetcher, state = make()
    fabric.load(tmp_path / "saved", state)
    assert list(map(int, prefetcher)) == list(range(2, 8))


def test_closing_the_prefetcher_ends_the_loop_but_not_the_epoch(device):
    loader = accelerator_for(device).prepare(DataLoader(range(10)))
    with Prefetcher(loader) as prefetcher:
        batches = iter(prefetcher)
        next(batches)
    assert (list(batches), loader.end_of_dataloader, loader.iteration) == ([], False, 0)


PREPARING = {
    "alone": lambda accelerator, loader: accelerator.prepare(loader),
    "among others": lambda accelerator, loader: accelerator.prepare(torch.nn.Linear(1, 1), loader)[
        1
    ],
    "as a loader": lambda accelerator, loader: accelerator.prepare_data_loader(loader),
}


@pytest.mark.parametrize("how", PREPARING)
def test_a_prefetcher_that_is_prepared_takes_the_epochs_last_gradient_step(device, how):
    accelerator = accelerator_for(device)
    accelerator.gradient_accumulation_steps = 2
    batches = PREPARING[how](accelerator, Prefetcher(DataLoader(range(3)), transform=torch.neg))
    seen = []
    for batch in batches:
        with accelerator.accumulate():
            seen.append((batch.item(), batch.device.type, accelerator.sync_gradients))
    assert seen == [(0, device.type, False), (-1, device.type, True), (-2, device.type, True)]
    assert batches.stats().batches == 3


def test_a_transform_draws_at_the_top_of_its_step(device):
    loader = accelerator_for(device).prepare(DataLoader(range(4)))

    def run(wrap):
        torch.manual_seed(0)
        return [(batch, torch.rand(())) for batch in wrap(lambda _: torch.rand(()))]

    assert run(lambda draw: Prefetcher(loader, transform=draw)) == run(
        lambda draw: map(draw, loader)
    )


def test_a_prefetcher_from_before_the_import_is_refused_where_it_would_lose_a_step():
    run_script("""
        batches = Prefetcher(DataLoader(range(5)), "cpu")
        from accelerate import Accelerator
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        with pytest.raises(RuntimeError, match="before Accelerate was imported"):
            iter(accelerator.prepare(batches))
        assert len(list(accelerator.prepare(batches))) == 5
    """)
