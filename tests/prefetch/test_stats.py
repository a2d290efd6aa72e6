"""`stats()` tells the start of an epoch from a slow source, and names the option that helps."""

import dataclasses
import time

import pytest
from support import numbered
from torch.utils.data import DataLoader

from mtc_loader import Prefetcher


class Slow:
    def __init__(self, in_iter=0, first=0, later=0):
        self.seconds = in_iter, first, later

    def __iter__(self):
        time.sleep(self.seconds[0])
        return (time.sleep(self.seconds[1 + bool(index)]) for index in range(3))


@pytest.mark.parametrize("depth", [None, 2])
@pytest.mark.parametrize("where", ["in_iter", "first", "later"])
def test_a_wait_counts_as_the_start_or_as_the_source(where, depth):
    prefetcher = Prefetcher(Slow(**{where: 0.1}), "cpu", depth=depth)
    for _ in range(2):
        list(prefetcher)
    stats = prefetcher.stats()
    assert stats.wait_seconds >= stats.start_seconds
    if where == "later":
        assert stats.source_seconds >= 0.4
        assert stats.wait_seconds - stats.start_seconds >= 0.2
    else:
        assert stats.start_seconds >= 0.2


SLOW_SOURCE = {"wait_seconds": 9, "source_seconds": 9, "start_seconds": 1}
SLOW_START = {"wait_seconds": 9, "source_seconds": 9, "start_seconds": 8}
OPTIONS = ("depth=2", "background=True", "persistent_workers=True", "more DataLoader workers")


@pytest.mark.parametrize(
    ("make", "options", "seconds", "named"),
    [
        (Slow, {}, SLOW_SOURCE, [0, 3]),
        (Slow, {}, SLOW_START, []),
        (Slow, {"depth": 2}, SLOW_SOURCE, [3]),
        (Slow, {"background": False}, SLOW_SOURCE, [1, 3]),
        (lambda: numbered(3), {}, {"wait_seconds": 9, "staging_seconds": 9}, [0]),
        (lambda: DataLoader(range(3)), {}, SLOW_SOURCE, [1, 3]),
        (lambda: DataLoader(range(3), num_workers=1), {}, SLOW_SOURCE, [3]),
        (lambda: DataLoader(range(3), num_workers=1), {}, SLOW_START, [2]),
        (lambda: DataLoader(range(3), num_workers=1, persistent_workers=True), {}, SLOW_START, []),
    ],
)
def test_the_verdict_names_only_what_would_help(make, options, seconds, named):
    prefetcher = Prefetcher(make(), "cpu", **options)
    list(prefetcher)
    quiet = dict.fromkeys(["source_seconds", "staging_seconds", "start_seconds", "gil_seconds"], 0)
    stats = dataclasses.replace(prefetcher.stats(), consumer_seconds=1, **quiet | seconds)
    verdict = str(stats).splitlines()[-1]
    assert [x for x in OPTIONS if x in verdict] == [OPTIONS[index] for index in named]
