"""What `enforce_contiguity` costs when there is nothing to fix."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import enforce_contiguity
from . import workloads
from .table import OURS, Table
from .timing import Bench

_CALLS = 1000


def _fixed(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value if value.is_contiguous() else value.contiguous()
    if isinstance(value, (list, tuple)):
        return type(value)([_fixed(item) for item in value])
    if isinstance(value, dict):
        return {key: _fixed(item) for key, item in value.items()}
    return value


def _plain_decorator(fn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return fn(*[_fixed(arg) for arg in args], **{k: _fixed(v) for k, v in kwargs.items()})

    return wrapper


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _repeat(fn: Callable[..., Any], call: tuple[tuple[Any, ...], dict[str, Any]]) -> None:
    args, kwargs = call
    for _ in range(_CALLS):
        fn(*args, **kwargs)


def overhead(bench: Bench) -> Iterator[Table]:
    x = torch.ones(4, 4, device=bench.device)
    calls = {
        "one tensor": ((x,), {}),
        "a module, three tensors, two keywords": ((torch.nn.ReLU(), x, x, x), {"mask": x, "p": 0}),
        "one nested sample of 33 tensors": ((workloads.meta(0, samples=1),), {}),
    }
    decorated = {
        OURS: functools.partial(_repeat, enforce_contiguity(_nothing)),
        "plain decorator": functools.partial(_repeat, _plain_decorator(_nothing)),
    }
    # Milliseconds for a thousand calls are microseconds for one.
    rows = {name: bench.race(decorated, [call]) for name, call in calls.items()}
    yield Table("enforce_contiguity with nothing to fix", "us a call", rows)
