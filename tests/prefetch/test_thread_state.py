"""The reader runs the source as the caller's thread would."""

import contextvars
import sqlite3

import pytest
import torch
from support import reading_ahead
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

VARIABLE = contextvars.ContextVar("variable", default="unset")


class Sevens(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return 7 if func is torch.zeros else func(*args, **kwargs or {})


def product():
    return torch.ones(2, 2) @ torch.ones(2, 2)


def read(probe):
    return list(reading_ahead((probe() for _ in range(2)), "cpu"))


@pytest.mark.parametrize(
    ("mode", "probe"),
    [
        (torch.no_grad, torch.is_grad_enabled),
        (torch.inference_mode, torch.is_inference_mode_enabled),
        (lambda: torch.autocast("cpu", torch.bfloat16), lambda: product().dtype),
        (lambda: torch.device("meta"), lambda: torch.ones(1).device),
        (Sevens, lambda: type(torch.zeros(1))),
    ],
    ids=["no_grad", "inference", "autocast", "default device", "function mode"],
)
def test_the_source_runs_under_the_callers_mode(mode, probe):
    with mode():
        expected, got = probe(), read(probe)
    assert got == [expected] * 2
    assert read(probe) == [probe()] * 2 != got


def test_a_dispatch_mode_sees_the_sources_work():
    with FlopCounterMode(display=False) as counter:
        read(product)
    assert counter.get_total_flops() == 2 * 16


def test_the_source_sees_the_callers_context_variables():
    def run():
        VARIABLE.set("set")
        return read(VARIABLE.get)

    assert contextvars.copy_context().run(run) == ["set"] * 2


def test_autocast_keeps_no_cast_of_an_outdated_weight():
    weight = torch.ones(1, 1, requires_grad=True)

    def encoded():
        for _ in range(3):
            yield (weight @ torch.ones(1, 1)).item()
            weight.data += 1

    with torch.autocast("cpu", torch.bfloat16):
        batches = iter(reading_ahead(encoded(), "cpu"))
    assert list(batches) == [1, 2, 3]


@pytest.mark.gpu
def test_batches_arrive_under_a_default_device_and_cuda_autocast():
    def encoded():
        yield [product(), torch.ones(3, device="cpu")]

    with torch.device("cuda"), torch.autocast("cuda", torch.float16):
        ((made, moved),) = reading_ahead(encoded(), "cuda")
    assert (made.dtype, made.tolist(), moved.is_cuda) == (torch.float16, [[2, 2]] * 2, True)


def test_an_error_on_our_thread_mentions_background():
    database = sqlite3.connect(":memory:")

    def rows():
        yield from database.execute("select 1")

    with pytest.raises(sqlite3.ProgrammingError) as caught:
        list(reading_ahead(rows(), "cpu"))
    assert "background=False" in caught.value.__notes__[0]
    assert list(reading_ahead(rows(), "cpu", background=False)) == [(1,)]
    database.close()
    with pytest.raises(sqlite3.ProgrammingError) as caught:
        list(reading_ahead(rows(), "cpu", background=False))
    assert not hasattr(caught.value, "__notes__")


def test_an_exit_on_our_thread_arrives_in_its_place():
    def leaving():
        yield 1
        raise SystemExit(3)

    batches = iter(reading_ahead(leaving(), "cpu"))
    assert next(batches) == 1
    with pytest.raises(SystemExit):
        next(batches)
    assert list(batches) == []


def test_a_loop_that_continues_is_read_under_its_own_mode():
    source = (torch.is_grad_enabled() for _ in range(9))
    prefetcher = reading_ahead(source, "cpu")
    assert next(iter(prefetcher))
    with torch.no_grad():
        assert not list(prefetcher)[-1]
