"""Tells users where the copies come from."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch

_logger = logging.getLogger("mtc_loader.contiguity")
_lock = threading.Lock()


class CopyTotals(NamedTuple):
    copies: int
    bytes: int


class ContiguityReport(dict[str, CopyTotals]):
    """The totals by function, the most bytes first. Printed, it is a table."""

    def __str__(self) -> str:
        if not self:
            return "enforce_contiguity has copied nothing."
        width = max(len("function"), *map(len, self))
        rows = [f"{'function':<{width}}  {'copies':>10}  {'bytes':>15}"]
        for name, totals in self.items():
            rows.append(f"{name:<{width}}  {totals.copies:>10,}  {totals.bytes:>15,}")
        return "\n".join(rows)


_totals: dict[str, CopyTotals] = {}


@contextlib.contextmanager
def record_copy(function: str, path: str, tensor: torch.Tensor) -> Iterator[None]:
    with torch.profiler.record_function(f"mtc_loader::contiguous {function}({path})"):
        yield
    size = tensor.numel() * tensor.element_size()
    if not isinstance(size, int):
        return  # A tracer's symbolic tensor, of which nothing was copied.
    with _lock:
        before = _totals.get(function, CopyTotals(0, 0))
        _totals[function] = CopyTotals(before.copies + 1, before.bytes + size)
    if _logger.isEnabledFor(logging.INFO):
        shape, strides = (
            (None, None) if tensor.is_nested else (tuple(tensor.shape), tensor.stride())
        )
        facts = {
            "function": function,
            "path": path,
            "shape": shape,
            "strides": strides,
            "bytes": size,
        }
        message = (
            "%(function)s: copied %(path)s, shape %(shape)s, strides %(strides)s, %(bytes)d bytes"
        )
        _logger.info(message, facts, extra=facts)


def contiguity_report(*, reset: bool = False) -> ContiguityReport:
    """The copies that `enforce_contiguity` has made: `(copies, bytes)` by function name.

    Args:
        reset: Start counting again from zero.

    Example:
        enforce_contiguity(lambda x: x.view(-1))(torch.rand(3, 4).t())
        print(contiguity_report(reset=True))
    """
    with _lock:
        report = ContiguityReport(sorted(_totals.items(), key=lambda item: -item[1].bytes))
        if reset:
            _totals.clear()
    return report
