import collections
import dataclasses
import inspect
import logging
import sys
import types

import pytest
import torch
from support import library

from mtc_loader import contiguity_report, enforce_contiguity

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Inputs:
    x: torch.Tensor
    name: str = "inputs"


def arguments(a, /, b=None, *rest, key=None, **more):
    return [a, b, *rest, key, *more.values()]


def strided(device="cpu"):
    return torch.arange(6.0, device=device).view(2, 3).t()


def channels_last():
    return torch.rand(2, 3, 4, 4).to(memory_format=torch.channels_last)


def test_nested_and_keyword_tensors_arrive_contiguous(device):
    x = strided(device)
    nested = {"list": [x], "pair": Pair(x, 1)}
    a, b, rest, key, more = enforce_contiguity(arguments)(x, nested, (x,), key=Inputs(x), z=x)
    for tensor in (a, b["list"][0], b["pair"].left, rest[0], key.x, more):
        assert tensor.is_contiguous()
        assert torch.equal(tensor, x)
    assert nested["list"][0] is x
    assert a is more


def test_every_other_argument_arrives_as_the_same_object():
    cycle = [torch.ones(2)]
    cycle.append(cycle)
    others = [torch.ones(2), [torch.ones(2)], Inputs(torch.ones(2)), cycle, "s", torch.nn.ReLU()]
    others.append(torch.eye(2).to_sparse_csr())
    for first in (torch.ones(1), strided()):
        got = enforce_contiguity(arguments)(first, *others)
        assert all(new is old for new, old in zip(got[1:-1], others, strict=True))


@pytest.mark.parametrize("chosen", ["a", "b", "rest", "key", "more"])
def test_only_the_chosen_parameter_is_fixed(chosen):
    fn = enforce_contiguity(parameters=[chosen])(arguments)
    got = fn(strided(), strided(), strided(), key=strided(), z=strided())
    names = list(inspect.signature(arguments).parameters)
    assert [tensor.is_contiguous() for tensor in got] == [name == chosen for name in names]
    assert fn(None, b=strided())[1].is_contiguous() == (chosen == "b")


@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.preserve_format])
def test_channels_last_is_not_undone(memory_format):
    image = channels_last()
    same, crop, matrix, _ = enforce_contiguity(arguments, memory_format=memory_format)(
        image, image[:, :, 1:], strided()
    )
    assert same is image
    assert crop.is_contiguous(memory_format=torch.channels_last)
    assert matrix.is_contiguous()
    assert enforce_contiguity(arguments)(image)[0].is_contiguous()


def test_gradients_flow_and_the_signature_is_kept():
    class Flatten(torch.nn.Module):
        @enforce_contiguity
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            """Needs a contiguous input."""
            return x.view(-1)

    leaf = torch.ones(2, 3, requires_grad=True)
    Flatten()(leaf.t()).sum().backward()
    assert leaf.grad.eq(1).all()
    assert str(inspect.signature(Flatten().forward)) == "(x: torch.Tensor) -> torch.Tensor"
    assert Flatten.forward.__doc__ == "Needs a contiguous input."


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"k": [x]}, lambda x: Pair(x, 1), Inputs])
def test_it_compiles_without_a_graph_break(device, wrap):
    class Model(torch.nn.Module):
        @enforce_contiguity
        def forward(self, value, scale):
            if isinstance(value, dict):
                value = value["k"][0]
            x = (
                value.x
                if isinstance(value, Inputs)
                else value.left
                if isinstance(value, Pair)
                else value
            )
            return x.view(-1) * scale

    torch.compiler.reset()
    compiled = torch.compile(Model(), fullgraph=True, backend="aot_eager")
    for x in (strided(device), strided(device).contiguous()):
        assert torch.equal(compiled(wrap(x), scale=2), x.reshape(-1) * 2)


def test_copies_are_logged_counted_and_profiled(caplog):
    contiguity_report(reset=True)
    fn = enforce_contiguity(arguments)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with (
        caplog.at_level(logging.INFO, "mtc_loader"),
        torch.profiler.profile(activities=activities, profile_memory=True) as profile,
    ):
        kept = fn(torch.ones(1), {"boxes": [strided()]})
    (record,) = caplog.records
    assert (record.function, record.path) == ("arguments", 'b["boxes"][0]')
    assert (record.shape, record.strides, record.bytes) == ((3, 2), (1, 3), 24)
    (event,) = [event for event in profile.events() if "mtc_loader::contiguous" in event.name]
    assert event.cpu_memory_usage == kept[1]["boxes"][0].nbytes
    fn(strided())
    assert "arguments" in str(contiguity_report())
    assert contiguity_report(reset=True) == {"arguments": (2, 48)}
    assert not contiguity_report()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: enforce_contiguity(arguments, parameters=["c"]), "no parameter 'c'"),
        (lambda: enforce_contiguity(memory_format="nhwc"), "memory_format must be"),
        (lambda: enforce_contiguity(torch.nn.ReLU()), "function or method"),
    ],
)
def test_a_bad_argument_is_named(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


WRITES = {
    "operator": lambda x: x.add_(1),
    "view": lambda x: x[0].fill_(5),
    "out": lambda x: torch.add(x, 2, out=x),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_copy_reaches_the_caller(write, mode):
    def run(decorate):
        with mode():
            base = torch.zeros(2, 3)
            decorate(lambda batch: WRITES[write](batch["x"][0]))({"x": [base.t()]})
        return base.tolist()

    assert run(enforce_contiguity) == run(lambda function: function)


def test_gradients_flow_through_a_write_that_is_carried_back():
    def run(decorate):
        weight = torch.ones(2, 3, requires_grad=True)
        hidden = (weight * 2).t()
        decorate(lambda x: x.mul_(3))(hidden)
        decorate(torch.no_grad()(lambda x: x.add_(1)))(weight.t())
        hidden.sum().backward()
        return weight.tolist(), weight.grad.tolist()

    assert run(enforce_contiguity) == run(lambda function: function)


def test_an_argument_that_is_only_read_is_not_written():
    expanded = torch.ones(1, 3).expand(2, 3)
    assert enforce_contiguity(lambda x: x.view(-1).sum())(expanded) == 6
    assert expanded._version == 0


def test_changes_to_a_rebuilt_container_reach_the_caller_even_after_an_error():
    @enforce_contiguity
    def change(batch, same):
        assert same is batch
        batch["loss"], batch["alias"] = 1, batch["items"]
        del batch["old"]
        batch["items"].reverse()
        batch["record"].note = "seen"
        raise KeyError

    strided = torch.zeros(2, 3).t()
    items, record = [strided, 7], types.SimpleNamespace(x=strided)
    batch = {"old": 0, "items": items, "record": record}
    with pytest.raises(KeyError):
        change(batch, batch)
    assert list(batch) == ["items", "record", "loss", "alias"]
    assert batch["items"] is batch["alias"] is items
    assert (items[0], items[1] is strided, record.x is strided, record.note) == (
        7,
        True,
        True,
        "seen",
    )


@dataclasses.dataclass(slots=True)
class Slotted:
    x: torch.Tensor
    y: object = None


@pytest.mark.parametrize("kind", ["slots", "tensordict", "graph", "ordered"])
def test_changes_to_other_containers_reach_the_caller(kind):
    strided, added = torch.zeros(2, 3).t(), torch.ones(1)
    make, change, holds = {
        "slots": (Slotted, lambda d: setattr(d, "y", added), lambda d: d.y is added),
        "tensordict": (
            lambda x: library("tensordict").TensorDict({"x": x}),
            lambda d: d.set("y", added),
            lambda d: d["y"] is added,
        ),
        "graph": (
            lambda x: library("torch_geometric.data").Data(x=x),
            lambda d: setattr(d, "y", added),
            lambda d: d.y is added,
        ),
        "ordered": (
            lambda x: collections.OrderedDict(x=x, y=0),
            lambda d: d.move_to_end("x"),
            lambda d: list(d) == ["y", "x"] and d["x"] is strided,
        ),
    }[kind]
    container = make(strided)
    enforce_contiguity(lambda batch: change(batch))(container)
    assert holds(container)


def test_writes_to_two_arguments_are_refused_only_if_they_share_memory():
    add_to_both = enforce_contiguity(lambda x, y: (x.add_(1), y.add_(2)))
    base = torch.zeros(2, 4)
    left, right = base[:, :2], base[:, 2:]
    assert list(map(id, add_to_both(left, right))) == [id(left), id(right)]
    assert base.tolist() == [[1, 1, 2, 2]] * 2
    for first in (base, base.t()):
        with pytest.raises(RuntimeError, match="which share memory"):
            add_to_both(first, left)


def test_an_autograd_function_may_work_in_place():
    class Double(torch.autograd.Function):
        @staticmethod
        @enforce_contiguity
        def forward(ctx, x):
            ctx.mark_dirty(x.mul_(2))
            return x

        @staticmethod
        @enforce_contiguity
        def backward(ctx, gradient):
            return gradient.mul_(2)

    weight = torch.ones(2, 3, requires_grad=True)
    hidden = weight.t().clone()
    Double.apply(hidden)
    hidden.sum().backward()
    assert (hidden.unique().item(), weight.grad.unique().item()) == (2, 2)


def test_a_change_of_a_copys_shape_is_an_error():
    with pytest.raises(RuntimeError, match="changed the shape of x in place"):
        enforce_contiguity(lambda x: x.unsqueeze_(0))(torch.zeros(2, 3).t())


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs lazy annotations")
def test_an_annotation_may_name_what_is_not_defined():
    @enforce_contiguity
    def flat(x: Undefined):  # noqa: F821
        return x.view(-1)

    assert len(flat(torch.zeros(2, 3).t())) == 6
