import copy
import itertools
import pickle
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import MIB, assert_same, by_to, eventually, numbered, numbers, readers, worker_loader
from torch.utils.data import DataLoader

from mtc_loader import Prefetcher, PrefetchStats

both_modes = pytest.mark.parametrize("background", [True, False])


class Counting:
    def __init__(self):
        self.pulled = 0
        self.threads = []

    def __iter__(self):
        self.threads.append(threading.current_thread())
        return self._items()

    def _items(self):
        self.threads.append(threading.current_thread())
        for self.pulled in itertools.count(1):
            yield torch.tensor([self.pulled - 1])


class Where:
    """A dataset of the threads that read it."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return threading.get_ident()


class Flaky:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 3:
            raise KeyError("item 3")
        return torch.tensor([index])


@both_modes
@pytest.mark.parametrize("depth", [1, 2, 50])
def test_every_epoch_gives_all_batches_in_order(device, background, depth):
    source = [{"x": torch.rand(size), "k": size} for size in (1, MIB, 0, 7, MIB, 3)]
    prefetcher = Prefetcher(source, device, depth=depth, background=background)
    assert len(prefetcher) == 6
    for _ in range(3):
        assert_same(list(prefetcher), by_to(source, device))


@both_modes
def test_it_reads_depth_batches_ahead_from_the_first_next_on(background):
    source = Counting()
    prefetcher = Prefetcher(source, "cpu", depth=3, background=background)
    batches = iter(prefetcher)
    assert (source.pulled, readers()) == (0, [])
    for delivered in range(1, 5):
        next(batches)
        eventually(lambda: source.pulled >= delivered + 3)  # noqa: B023
    prefetcher.close()
    assert source.pulled == 7
    caller, reader = source.threads
    assert caller is threading.current_thread()
    assert (reader is not caller) == background


@pytest.mark.parametrize(("background", "here"), [(None, True), (True, False), (False, True)])
def test_a_loader_without_workers_is_read_on_the_callers_thread(background, here):
    prefetcher = Prefetcher(DataLoader(Where(), None), "cpu", depth=2, background=background)
    assert [ident == threading.get_ident() for ident in prefetcher] == [here, here]


@pytest.mark.parametrize(("background", "threads"), [(None, 0), (True, 1)])
def test_a_list_gets_a_thread_only_on_request(device, background, threads):
    source = numbered(9)
    with Prefetcher(source, device, depth=2, background=background) as prefetcher:
        batches = iter(prefetcher)
        first = next(batches)
        assert len(readers()) == threads
        assert_same([first, *batches], by_to(source, device))


@both_modes
@pytest.mark.parametrize("size", [4, MIB])
def test_a_source_may_refill_one_buffer(device, background, size):
    buffer = torch.empty(size)
    refills = (buffer.fill_(k) for k in range(10))
    results = list(Prefetcher(refills, device, depth=4, background=background))
    assert_same(results, [torch.full((size,), float(k), device=device) for k in range(10)])


@both_modes
@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_arrives_in_its_place_and_reading_can_go_on(device, background, workers):
    loader = DataLoader(Flaky(), None, num_workers=workers)
    batches = iter(Prefetcher(loader, device, depth=4, background=background))
    assert numbers(itertools.islice(batches, 3)) == [0, 1, 2]
    with pytest.raises(KeyError, match="item 3") as caught:
        next(batches)
    assert "__getitem__" in "".join(traceback.format_exception(caught.value))
    assert numbers(batches) == [4, 5]


@both_modes
def test_a_break_stops_the_reader_and_frees_the_batches(background):
    alive = []

    class Source:
        def __iter__(self):
            while True:
                marker = Where()
                alive.append(weakref.ref(marker))
                yield torch.ones(1), marker
                del marker

    prefetcher = Prefetcher(Source(), "cpu", background=background)
    for _ in prefetcher:
        break
    del _
    assert readers() == []
    assert all(marker() is None for marker in alive)


@both_modes
def test_a_one_shot_iterator_loses_nothing_to_a_break(background):
    prefetcher = Prefetcher(iter(numbered(10)), "cpu", depth=4, background=background)
    assert numbers(itertools.islice(prefetcher, 3)) == [0, 1, 2]
    assert readers() == []
    assert numbers(prefetcher) == list(range(3, 10))


def test_two_iterators_run_side_by_side():
    prefetcher = Prefetcher(numbered(5), "cpu")
    pairs = [(a.item(), b.item()) for a in prefetcher for b in prefetcher]
    assert pairs == list(itertools.product(range(5), repeat=2))


def test_threads_may_begin_loops_at_the_same_time():
    held = [iter(Prefetcher([1], "cpu")) for _ in range(200)]

    def loops():
        return sum(sum(Prefetcher([1], "cpu", background=False)) for _ in range(500))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert [job.result() for job in [pool.submit(loops) for _ in range(4)]] == [500] * 4
    finally:
        sys.setswitchinterval(interval)
    assert sum(map(sum, held)) == 200


def test_close_ends_the_iterators_and_a_new_epoch_can_follow():
    with Prefetcher(numbered(5), "cpu") as prefetcher:
        batches = iter(prefetcher)
        next(batches)
    assert readers() == []
    assert list(batches) == []
    assert numbers(prefetcher) == list(range(5))


def test_close_leaves_a_blocked_reader_behind_and_wakes_the_consumer():
    entered, release = threading.Event(), threading.Event()

    def blocked():
        entered.set()
        release.wait()
        yield torch.ones(1)

    prefetcher = Prefetcher(blocked(), "cpu", depth=2)
    got = []
    consumer = threading.Thread(target=got.extend, args=[prefetcher])
    consumer.start()
    entered.wait()
    prefetcher.close()
    consumer.join()
    assert (got, len(readers())) == ([], 1)
    release.set()
    eventually(lambda: not readers())


def test_attribute_reads_and_writes_reach_the_source():
    loader = DataLoader(numbered(4), batch_size=2)
    prefetcher = Prefetcher(loader, "cpu")
    assert prefetcher.dataset is loader.dataset
    prefetcher.worker_init_fn = print
    assert loader.worker_init_fn is print
    assert not hasattr(prefetcher, "state_dict")
    with pytest.raises(TypeError, match="len"):
        len(Prefetcher(iter([]), "cpu"))


def test_it_can_be_pickled_and_copied():
    prefetcher = Prefetcher(worker_loader(numbered(3)), "cpu", depth=5)
    list(prefetcher)
    for clone in (pickle.loads(pickle.dumps(prefetcher)), copy.deepcopy(prefetcher)):
        assert numbers(clone) == [0, 1, 2]
        assert "depth=5" in repr(clone)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"depth": 0}, "depth must be at least 1"),
        ({"depth": 1025}, "depth must be at most 1024"),
        ({"depth": 1.5}, "depth must be an integer"),
        ({"background": "yes"}, "background must be"),
        ({"continues": "yes"}, "continues must be"),
        ({"deep": 2}, "unexpected keyword argument 'deep'"),
        ({"source": 3}, "source must be iterable"),
    ],
)
def test_a_bad_argument_fails_at_the_call(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Prefetcher(**{"source": [], "device": "cpu"} | arguments)


def test_stats_count_what_was_delivered(device):
    prefetcher = Prefetcher(
        [[torch.ones(4), torch.ones(MIB), torch.eye(2).to_sparse()]] * 3, device
    )
    assert "No batch" in str(prefetcher.stats())
    list(prefetcher)
    stats = prefetcher.stats()
    assert (stats.batches, stats.bytes) == (3, 3 * (16 + 4 * MIB))
    assert (stats.packed_tensors, stats.large_tensors, stats.own_to_leaves) == (3, 3, 3)
    assert min(stats.source_seconds, stats.staging_seconds, stats.wait_seconds) > 0


@pytest.mark.parametrize(
    ("seconds", "verdict"),
    [
        ({"consumer_seconds": 9, "wait_seconds": 0.1}, "is your step"),
        ({"source_seconds": 2, "staging_seconds": 1, "wait_seconds": 1}, "is the source"),
        ({"source_seconds": 1, "staging_seconds": 2, "wait_seconds": 1}, "is staging"),
        ({"source_seconds": 1, "state_seconds": 2, "wait_seconds": 1}, "track_state=False"),
        ({"source_seconds": 2, "wait_seconds": 2, "start_seconds": 1.5}, "start of each epoch"),
        ({"plain_routes": ("A reason.",)}, "A reason."),
        ({"staging_seconds": 2, "wait_seconds": 1, "own_to_leaves": 9}, "register_container"),
    ],
)
def test_printed_stats_name_the_bottleneck(seconds, verdict):
    assert verdict in str(PrefetchStats(batches=1, **seconds))


def test_stages_show_in_the_profiler(device):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        list(Prefetcher(numbered(1), device, background=False))
    stages = {f"mtc_loader::{s}" for s in ("walk", "plan", "stage", "make_tensors", "rebuild")}
    assert stages <= {event.name for event in profile.events()}


class Pinnable:
    def __init__(self, tensor):
        self.tensor = tensor

    def pin_memory(self):
        return Pinnable(self.tensor.pin_memory())


@pytest.mark.gpu
@both_modes
def test_a_loader_without_workers_pins_only_what_is_not_uploaded(background, monkeypatch):
    buffer, small = torch.empty(MIB), torch.empty(3)

    class Refilling:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return {"x": [buffer.fill_(index)], "kept": (Pinnable(small.fill_(index)),)}

    pinned, pin = [], torch.Tensor.pin_memory
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda t: pinned.append(len(t)) or pin(t))
    loader = worker_loader(Refilling(), workers=0, pin_memory=True)
    batches = list(Prefetcher(loader, "cuda", background=background))
    assert pinned == [3] * 6
    for index, batch in enumerate(batches):
        assert_same(batch["x"], [torch.full((MIB,), float(index), device="cuda")])
        assert batch["kept"][0].tensor.tolist() == [index] * 3
    assert next(iter(Prefetcher(loader, "cuda", exclude="x")))["x"][0].is_pinned()
    assert next(iter(Prefetcher(loader, "cpu")))["kept"][0].tensor.is_pinned()


@pytest.mark.gpu
def test_a_step_may_write_to_the_memory_of_a_pinning_loaders_dataset():
    buffer = torch.empty(16 * MIB)

    class Refilling:
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return buffer.fill_(index)

    batches = []
    for batch in Prefetcher(worker_loader(Refilling(), workers=0, pin_memory=True), "cuda"):
        buffer[-1] = -1
        batches.append(batch)
    assert [batch.unique().tolist() for batch in batches] == [[index] for index in range(12)]


def test_a_source_needs_no_iter_method():
    assert numbers(itertools.islice(Prefetcher(Flaky(), "cpu"), 3)) == [0, 1, 2]


def test_a_source_without_a_length_is_true_and_so_is_its_loop():
    prefetcher = Prefetcher(iter([]), "cpu")
    assert prefetcher
    assert iter(prefetcher)


def test_the_sources_special_methods_are_not_the_prefetchers():
    assert type(copy.deepcopy(Prefetcher(torch.ones(2), "cpu"))) is Prefetcher


def test_a_subclass_keeps_its_own_attributes_and_methods():
    class Source(list):
        state_dict = load_state_dict = list.copy

    class Subclass(Prefetcher):
        label = None

        def __init__(self, source):
            self.early = 1
            super().__init__(source, "cpu")
            self.early, self.label = 2, "ours"

        def state_dict(self):
            return "ours"

    source = Source()
    prefetcher = Subclass(source)
    assert (prefetcher.early, prefetcher.label, prefetcher.state_dict()) == (2, "ours", "ours")
    assert vars(source) == {}
