import collections
import dataclasses
import types

import pytest
import torch
from support import assert_arrives, assert_same, run_script, send, send_counting
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils import _pytree as pytree

from mtc_loader import register_container, start_copy

Pair = collections.namedtuple("Pair", "left right")


class Tagged(list):
    def __init__(self, items, tag):
        super().__init__(items)
        self.tag = tag


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    x: torch.Tensor
    doubled: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "x", self.x + 1)
        object.__setattr__(self, "doubled", self.x * 2)


class Box:
    def __init__(self, content):
        self.content = content


class RegisteredBox(Box):
    pass


class PytreeBox(Box):
    pass


class SelfMoving(Box):
    def to(self, device):
        self.content = self.content.to(device) + 1


class Stubborn:
    def to(self, device):
        raise KeyError("no")


def rebox(children, total):
    assert children[0].sum().item() == total  # It may read the values.
    return RegisteredBox(*children)


register_container(RegisteredBox, lambda box: ([box.content], box.content.sum().item()), rebox)
pytree.register_pytree_node(
    PytreeBox, lambda box: ([box.content], None), lambda children, _: PytreeBox(*children)
)


def test_standard_containers_keep_type_order_and_settings(device, way):
    x = torch.arange(3.0)
    ordered = collections.OrderedDict(a=x, b=x)
    ordered.move_to_end("a")
    batch = [
        Pair(x, "name"),
        ordered,
        collections.defaultdict(list, a=x),
        collections.deque([x], maxlen=4),
        Tagged([x], "tag"),
        AttributeDict(a=x),
        collections.UserDict(a=x),
        types.SimpleNamespace(a=x),
        x.max(0),
    ]
    results = send(batch, device, way)
    pair, ordered, default, queue, tagged, attributes, user, space, top = results
    assert list(map(type, results)) == list(map(type, batch))
    moved = [pair.left, ordered["a"], default["a"], queue[0], tagged[0], attributes["a"]]
    assert_same([*moved, user["a"], space.a], [x.to(device)] * 8)
    assert top.values.device == device
    assert (pair.right, list(ordered), tagged.tag) == ("name", ["b", "a"], "tag")
    assert (default.default_factory, queue.maxlen) == (list, 4)
    assert way == "worker" or attributes.a is attributes["a"]
    assert batch[4][0] is x


def test_a_dataclass_is_moved_without_running_post_init_again(device, way):
    result = send(Sample(torch.zeros(2)), device, way)
    assert_same([result.x, result.doubled], [torch.ones(2, device=device) * n for n in (1, 2)])


def test_a_read_only_mapping_is_rebuilt_only_if_it_holds_tensors(device):
    plain = types.MappingProxyType({"a": 1})
    same, moved = send([plain, types.MappingProxyType({"a": torch.ones(1)})], device, "prefetcher")
    assert same is plain
    assert_same(dict(moved), {"a": torch.ones(1, device=device)})


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu(device, way):
    sequence = pack_sequence([torch.ones(2), torch.ones(3)], enforce_sorted=False)
    result = send(sequence, device, way)
    assert type(result) is PackedSequence
    assert_same(list(result), list(sequence.to(device)))


@pytest.mark.parametrize("cls", [RegisteredBox, PytreeBox])
@pytest.mark.parametrize("way", ["prefetcher", "worker"])
def test_registered_containers_are_packed(device, way, cls):
    result, stats = send_counting(cls(torch.arange(4)), device, way)
    assert type(result) is cls
    assert_same(result.content, torch.arange(4, device=device))
    assert (stats.packed_tensors, stats.worker_batches) == (1, way == "worker")


def test_an_object_with_to_is_moved_once_on_a_shallow_copy(device, way):
    box = SelfMoving(torch.zeros(1))
    result, _ = send([box, torch.ones(1)], device, way)
    assert_same([box.content, result.content], [torch.zeros(1), torch.ones(1, device=device)])


def test_excluded_values_are_left_unvisited_at_any_depth(device, way):
    x = torch.ones(2)
    batch = {"keep": x, "deep": [{"raw": [x, Stubborn()]}, Pair(x, x)], 0: [x], "s": Sample(x)}
    result = send(batch, device, way, exclude=["raw", "right", "doubled", 0])
    kept = [result["deep"][0]["raw"][0], result["deep"][1].right, result[0][0], result["s"].doubled]
    assert all(tensor.is_cpu for tensor in kept)
    assert way == "worker" or all(tensor is x for tensor in kept[:3])
    assert result["keep"].device == result["deep"][1].left.device == device


def test_an_error_names_the_path_and_keeps_its_cause(device, way):
    x = torch.ones(1)
    batch = {"boxes": [x, x, x, Pair(x, Stubborn())]}
    with pytest.raises(RuntimeError, match=r'^batch\["boxes"\]\[3\]\.right: KeyError') as caught:
        send(batch, device, way)
    assert isinstance(caught.value.__cause__, KeyError)
    assert batch["boxes"][0] is x
    assert_arrives([x], device, way)


@pytest.mark.parametrize("way", ["start_copy", "prefetcher", "worker"])
def test_a_container_that_holds_itself_is_refused(way):
    cycle = [torch.ones(1)]
    cycle.append({"again": cycle})
    with pytest.raises(ValueError, match="holds itself"):
        send(cycle, "cpu", way)


def test_nesting_stops_at_1000_levels():
    nested = torch.ones(1)
    for _ in range(1000):
        nested = [nested]
    assert len(start_copy(nested, "cpu").get()) == 1
    with pytest.raises(ValueError, match="limit of 1,000 levels"):
        start_copy([nested], "cpu")


def test_input_past_the_limits_is_refused_in_little_memory():
    run_script("""
        import numpy, pytest, resource
        start_copy([numpy.ones(1)], "cpu").get()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2048 * MIB,) * 2)
        bomb = ["a"]
        for _ in range(60):
            bomb = [bomb, bomb]
        huge = numpy.broadcast_to(numpy.ones(1), (2**25, 2**25))
        for batch in (bomb, [numpy.ones(1)] * (2**20 + 1), huge):
            pytest.raises(ValueError, start_copy, batch, "cpu").match("limit")
    """)


def test_a_list_that_changes_during_the_walk_is_an_error():
    batch = []

    class Meddler:
        def to(self, device):
            batch.clear()

    batch += [Meddler(), torch.ones(1)]
    with pytest.raises(RuntimeError, match="changed size"):
        start_copy(batch, "cpu")


@pytest.mark.parametrize("arguments", [(Box(1), id, id), (list, id, id), (Box, None, id)])
def test_a_bad_registration_is_refused(arguments):
    with pytest.raises((TypeError, ValueError)):
        register_container(*arguments)


def test_a_mapping_in_place_of_a_containers_children_is_refused():
    class Holder:
        pass

    register_container(Holder, lambda _: ({"x": torch.ones(1)}, None), lambda *_: Holder())
    with pytest.raises(TypeError, match=r"batch\[0\].*put the mapping in a list"):
        start_copy([Holder()], "cpu")
