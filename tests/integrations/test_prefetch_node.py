"""`PrefetchNode` yields and resumes as its source does."""

import gc
import itertools

import pytest
import torch
from support import assert_same, by_to, eventually, library, numbered, numbers, readers
from torch.utils.data import DataLoader, DistributedSampler

nodes = library("torchdata.nodes")
PrefetchNode = library("mtc_loader.torchdata").PrefetchNode

pytestmark = pytest.mark.filterwarnings("error:A Prefetcher")


def shuffling():
    sampler = nodes.SamplerWrapper(DistributedSampler(range(10), 1, 0))
    return nodes.Mapper(nodes.Batcher(sampler, 2), torch.tensor)


def with_workers():
    return nodes.IterableWrapper(DataLoader(range(10), 2, num_workers=1))


def threaded():
    return nodes.ParallelMapper(nodes.IterableWrapper(range(5)), torch.tensor, 2)


@pytest.mark.parametrize("make", [shuffling, with_workers, threaded])
@pytest.mark.parametrize("taken", [0, 2, 5, 6])
def test_it_resumes_exactly_with_and_without_the_node(device, make, taken):
    outcomes = []
    for saves, loads in itertools.product([False, True], repeat=2):
        first, second = (
            nodes.Loader(PrefetchNode(make(), device, depth=3) if ours else make())
            for ours in (saves, loads)
        )
        seen = [*first, *itertools.islice(first, taken)]
        second.load_state_dict(first.state_dict())
        seen += [*second, *itertools.islice(second, 1), *second]
        assert not (saves and loads) or {batch.device for batch in seen} == {device}
        outcomes.append(by_to(seen, "cpu"))
        if saves:
            first.root.close()
    assert_same(outcomes, [outcomes[0]] * 4)


def test_it_goes_back_to_its_own_state_inside_a_graph(device):
    node = PrefetchNode(nodes.IterableWrapper(numbered(6)), device, transform=torch.neg)
    root = nodes.Mapper(node, torch.abs)
    start = root.state_dict()
    assert numbers(itertools.islice(root, 2)) == [0, 1]
    middle = root.state_dict()
    for state, rest in ((middle, range(2, 6)), (start, range(6)), (middle, range(2, 6))):
        root.reset(state)
        assert numbers(root) == list(rest)
    with pytest.raises(KeyError):
        node.reset({})
    node.reset()
    assert numbers([next(node), next(node)]) == [0, -1]
    node.close()
    assert readers() == []


def test_its_reader_ends_with_a_loader_that_is_dropped():
    next(iter(nodes.Loader(PrefetchNode(shuffling(), "cpu", depth=2))))
    # A collection that has begun on the reader's thread makes ours return at once.
    eventually(lambda: gc.collect() >= 0 and readers() == [])


def test_workers_behind_it_pack(device):
    node = PrefetchNode(with_workers(), device)
    assert len([*nodes.Loader(node), *nodes.Loader(node)]) == node.stats().worker_batches == 10


def test_bad_arguments_are_refused_at_the_call():
    with pytest.raises(TypeError, match="IterableWrapper"):
        PrefetchNode([1])
    with pytest.raises(ValueError, match="continues"):
        PrefetchNode(threaded(), continues=True)
