"""With default options, the source's code runs when and where the plain loop would run it."""

import datetime
import itertools
import os
import sqlite3
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from support import as_is, library, numbered, numbers, readers, run_script
from torch.utils.data import DataLoader, IterableDataset

from mtc_loader import Pad, Prefetcher


@pytest.mark.parametrize("options", [{}, {"background": False}, {"continues": True}], ids=str)
def test_nothing_is_read_ahead_unless_that_is_asked_for(device, options):
    pulled = []
    prefetcher = Prefetcher((pulled.append(x) or x for x in numbered(5)), device, **options)
    assert [(len(pulled), readers()) for _ in prefetcher] == [(k, []) for k in range(1, 6)]
    assert prefetcher.stats().read_plan == "The source is read on demand."


def test_with_continues_the_next_loop_goes_on_with_the_same_iterator(device):
    prefetcher = Prefetcher(numbered(4), device, continues=True)
    loops = [numbers(itertools.islice(prefetcher, count)) for count in (3, 9, 4, 9)]
    assert loops == [[0, 1, 2], [3], [0, 1, 2, 3], [0, 1, 2, 3]]


def test_a_source_may_hold_a_handle_that_is_bound_to_its_thread(device):
    rows = sqlite3.connect(":memory:").execute("select 1 union select 2")
    assert numbers(Prefetcher((torch.tensor(row) for row in rows), device)) == [1, 2]


def test_a_source_that_has_ended_is_asked_again(device):
    lines = []

    class Log:
        def __iter__(self):
            return self

        def __next__(self):
            if not lines:
                raise StopIteration
            return lines.pop()

    batches = iter(Prefetcher(Log(), device))
    assert list(batches) == []
    lines.append(7)
    assert list(batches) == [7]


@pytest.mark.parametrize("make", [list, lambda rows: DataLoader(rows, 1)], ids=["list", "loader"])
def test_each_batch_has_the_mode_of_its_own_next(device, make):
    batches = iter(Prefetcher(make(numbered(4)), device))
    with torch.inference_mode():
        assert next(batches).is_inference()
    assert not any(batch.is_inference() for batch in batches)


def test_an_object_that_the_source_refills_matches_its_batch(device):
    class Info:
        pass

    def source():
        info = Info()
        for info.index in range(5):
            yield torch.tensor(info.index), info

    assert [(x.item(), info.index) for x, info in Prefetcher(source(), device)] == [
        (index, index) for index in range(5)
    ]


class Endless(IterableDataset):
    def __iter__(self):
        return map(torch.tensor, itertools.count())

    def __len__(self):
        return 6


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loop_that_stops_at_the_length_gets_no_warning_about_it(device, workers):
    batches = Prefetcher(DataLoader(Endless(), None, num_workers=workers), device)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Length of IterableDataset")
        assert numbers(itertools.islice(batches, len(batches))) == list(range(6))


def test_timms_loader_goes_on_after_a_break(device):
    def epochs(wrap):
        loader = wrap(library("timm.data.loader").MultiEpochsDataLoader(range(8), num_workers=1))
        return numbers(itertools.islice(loader, 3)), numbers(loader)

    assert epochs(lambda loader: Prefetcher(loader, device)) == epochs(as_is)


def test_a_node_that_is_reset_loses_nothing_of_a_generator(device):
    nodes = library("torchdata.nodes")
    node = library("mtc_loader.torchdata").PrefetchNode(
        nodes.IterableWrapper(iter(numbered(9))), device
    )
    loader = nodes.Loader(node)
    assert [numbers(itertools.islice(loader, 2)) for _ in range(2)] == [[0, 1], [2, 3]]


@pytest.mark.usefixtures("_new_accelerator")
def test_a_progress_bar_around_a_prepared_loader_keeps_the_last_optimizer_step(device):
    accelerator = library("accelerate").Accelerator(
        cpu=device.type == "cpu", gradient_accumulation_steps=4
    )
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1), DataLoader(torch.ones(10, 1)))
    steps = []
    for index, _ in enumerate(Prefetcher(library("tqdm").tqdm(loader, disable=True), device)):
        with accelerator.accumulate(model):
            steps += [index] * accelerator.sync_gradients
    assert steps == [3, 7, 9]


def sum_on_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), 2, rank)

    def batches():
        for index in range(4):
            time.sleep(0.02 * rank)
            dist.all_reduce(torch.ones(1))
            yield torch.tensor([100.0 * index])

    for options in ({}, {"depth": 3}, {"depth": 3, "background": False}):
        prefetcher = Prefetcher(batches(), "cpu", **options)
        sums = [dist.all_reduce(batch) or (batch.item(), readers()) for batch in prefetcher]
        assert sums == [(200.0 * index, []) for index in range(4)]
        assert prefetcher.stats().untried_options == ("background=True",)
    prefetcher = Prefetcher(itertools.count(), "cpu", background=True)
    assert next(iter(prefetcher)) == 0
    assert "a thread of ours" in prefetcher.stats().read_plan
    dist.destroy_process_group()


def test_a_collective_in_the_source_keeps_its_place_among_the_steps(tmp_path):
    run_script(f"""
        from test_plain_loop import sum_on_rank
        store = "{tmp_path}/store"
        torch.multiprocessing.start_processes(sum_on_rank, (store,), 2, start_method="fork")
    """)


@pytest.mark.parametrize("depth", [None, 2])
def test_an_error_keeps_its_context_in_a_loop_that_handles_another(depth):
    def batches():
        try:
            yield {}["root cause"]
        except KeyError:
            raise ValueError  # noqa: B904

    try:
        raise OSError
    except OSError:
        with pytest.raises(ValueError) as raised:  # noqa: PT011
            list(Prefetcher(batches(), "cpu", depth=depth))
    assert type(raised.value.__context__) is KeyError


def test_listing_an_iterator_does_not_ask_the_source_for_its_length():
    class Unsized:
        def __len__(self):
            raise NotImplementedError

        def __iter__(self):
            yield from range(3)

    assert list(iter(Prefetcher(Unsized(), "cpu"))) == [0, 1, 2]
    assert len(iter(Prefetcher(DataLoader(range(5), 2), "cpu"))) == 3


@pytest.mark.parametrize(
    ("start", "strategy"),
    [("fork", "file_descriptor"), ("fork", "file_system"), ("spawn", "file_descriptor")],
)
def test_rows_in_the_datasets_shared_memory_show_what_the_step_has_written(device, start, strategy):
    script = f"""
        from test_plain_loop import rows_and_stack
        torch.multiprocessing.set_sharing_strategy("{strategy}")
        table = torch.zeros(6, 4).share_memory_()
        options = dict(collate_fn=rows_and_stack, multiprocessing_context="{start}")
        prefetcher = Prefetcher(DataLoader(table, num_workers=1, **options), device)
        for step, (rows, padded, stack) in enumerate(prefetcher):
            assert rows[0].tolist() == padded.values[0].tolist() == [step] * 4
            table += 1
        assert prefetcher.stats().worker_batches == 6  # The stack is the worker's own.
    """
    run_script(script, device)


def rows_and_stack(rows):
    return rows, Pad(rows), torch.utils.data.default_collate(rows)
