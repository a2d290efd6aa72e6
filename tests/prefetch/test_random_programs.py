"""A random program sees no difference between its plain sources and default prefetchers."""

import gc

import pytest
from random_programs import SOURCES, WITHOUT_WORKERS, Program
from support import assert_same

from mtc_loader import Prefetcher


def log_of(seed, kind, device, wrap):
    program = Program(seed, kind, device, wrap)
    gc.disable()  # The collector would end a generator at another moment in each run.
    try:
        return program.run()
    finally:
        # Left to the collector, PyTorch waits five seconds for each persistent worker.
        for source in program.sources:
            root = getattr(source, "root", None)
            loader = source if root is None else root.iterable
            for iterator in (getattr(loader, "_iterator", None), getattr(root, "_it", None)):
                getattr(iterator, "_shutdown_workers", int)()
        gc.enable()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", SOURCES)
def test_batches_draws_states_and_side_effects_are_the_plain_programs(device, kind):
    batches = 0
    for seed in range(40 if kind in WITHOUT_WORKERS else 20 if kind == "workers" else 6):
        expected = log_of(seed, kind, device, lambda source: source)
        log = log_of(seed, kind, device, lambda source: Prefetcher(source, device))
        assert [event[0] for event in log] == [event[0] for event in expected], seed
        assert_same(log, expected)
        batches += sum(event[0] == "batch" for event in log)
    assert batches > 30
