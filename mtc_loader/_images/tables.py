"""What a conversion to a tensor, and the arithmetic after it, make of each level of each channel.

That arithmetic is never imitated. The real functions run on a small image that has every level, and
their result is the table. It also shows the class, the dtype and the order in memory.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from .replay import blob_of

SIDE = 16
DTYPES = {
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
_PLANAR, _INTERLEAVED = (SIDE * SIDE, SIDE, 1), (1, 3 * SIDE, 3)
_SCALARS = {float, int, bool, str, type(None), torch.dtype, torch.memory_format, torch.device}
_OUTCOMES: dict[Hashable, "Outcome | None"] = {}
_MOST_OUTCOMES = 512
_NOTHING = torch.empty(0, device="cpu")


class Outcome(NamedTuple):
    """What an operator has returned."""

    table: "Table"
    cls: type
    #: Whether that is the operand's memory, and whether it is the very same object.
    is_alias: bool
    is_operand: bool


class Table:
    def __init__(self, values: torch.Tensor) -> None:
        self._values = values.as_subclass(torch.Tensor)
        self._is_interleaved = values.stride() == _INTERLEAVED
        self.dtype = values.dtype
        self.blob = blob_of(values)

    @staticmethod
    def of(values: Any) -> "Table | None":
        """None for a result that the engine cannot make."""
        is_plain = isinstance(values, torch.Tensor) and values.is_cpu and not values.requires_grad
        fits = is_plain and values.dtype in DTYPES and values.shape == (3, SIDE, SIDE)
        return Table(values) if fits and values.stride() in (_PLANAR, _INTERLEAVED) else None

    def strides(self, height: int, width: int) -> tuple[int, ...]:
        return (1, 3 * width, 3) if self._is_interleaved else (height * width, width, 1)

    def after(self, cls: type, key: Hashable, apply: Callable[[Any], Any]) -> Outcome | None:
        """The outcome of an operator that treats each element alone. `key` identifies it."""
        key = self, cls, key, torch.get_default_dtype(), class_of_results(cls)
        try:
            return _OUTCOMES[key]
        except KeyError:
            if len(_OUTCOMES) >= _MOST_OUTCOMES:  # Some arguments are drawn at random.
                _OUTCOMES.clear()
            return _OUTCOMES.setdefault(key, self._try(cls, apply))

    def _try(self, cls: Any, apply: Callable[[Any], Any]) -> Outcome | None:
        operand = self._values.clone().as_subclass(cls)
        try:
            result = apply(operand)
        except Exception:
            return None  # The real tensor meets the same error, or none.
        table = Table.of(result)
        # A float that an integer cannot hold converts differently in vector code.
        if table is None or (self.dtype.is_floating_point and not table.dtype.is_floating_point):
            return None
        is_alias = result.data_ptr() == operand.data_ptr()
        return Outcome(table, type(result), is_alias, result is operand)


def class_of_results(cls: Any) -> type:
    """torchvision's operators drop its classes, unless its set_return_type() says otherwise."""
    return cls if cls is torch.Tensor else type(_NOTHING.as_subclass(cls).neg())


def key_of(argument: Any) -> Hashable:
    """Identifies an argument that is the same for all pixels, or raises TypeError."""
    kind: Any = type(argument)
    if kind in _SCALARS:
        return (kind, argument) if argument else repr(argument)  # This tells 0.0 from -0.0.
    if kind is tuple or kind is list:
        for item in argument:
            if type(item) is not float or not item:
                return tuple(map(key_of, argument))
        return tuple(argument)
    if kind is torch.Tensor and argument.is_cpu and not argument.requires_grad:  # noqa: SIM102
        if argument.numel() <= 3:
            return argument.dtype, repr(argument.tolist())
    raise TypeError
