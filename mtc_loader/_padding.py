"""`Pad` and `Padded`, and the parts of padding that the extension leaves to Python."""

import cmath
import functools
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from . import _compat
from ._options import positive_int
from ._paths import PADDED_SIZES, PADDED_VALUES

Side = Literal["left", "right"]
#: A Pad's value, multiple_of and side.
Style = tuple[Any, int | tuple[int, ...], Side]

_LARGEST_BYTES = 1 << 40


class Pad:
    """Marks tensors in a batch that are to arrive padded and stacked, as one `Padded`.

    It copies nothing, and only the tensors' own bytes cross the bus.

    Example:
        texts = [torch.tensor([5, 6, 7]), torch.tensor([8])]
        padded = start_copy(Pad(texts), "cuda").get()
        assert padded.values.tolist() == [[5, 6, 7], [8, 0, 0]]
    """

    __slots__ = ("multiple_of", "side", "tensors", "value")

    def __init__(
        self,
        tensors: Iterable[torch.Tensor | np.ndarray[Any, Any]],
        value: complex = 0,
        *,
        multiple_of: int | Sequence[int] = 1,
        side: Side = "right",
    ) -> None:
        """The tensors are checked when the batch is copied, so that an error can name their place.

        Args:
            tensors: Tensors or NumPy arrays of one dtype, and of one rank that is at least 1.
            value: What fills the rest. Their dtype must be able to hold it.
            multiple_of: The first dimension is rounded up to a multiple of this. A tuple has a
                number for each dimension.
            side: Where the padding goes in every dimension. "left" is in front.

        Raises:
            TypeError: `value` is no number, or `multiple_of` no integer. The copy raises it for an
                item that is no tensor or array.
            ValueError: `side` or `multiple_of` is not valid. The copy raises it for mixed ranks or
                dtypes, and for a value that does not fit.
        """
        if side not in ("left", "right"):
            raise ValueError(f'side must be "left" or "right", got {side!r}')
        if type(value) not in (int, float):
            value = _plain_number(value)
        self.tensors = tuple(tensors)
        self.value = value
        self.multiple_of = (
            tuple(positive_int("multiple_of", each) for each in multiple_of)
            if isinstance(multiple_of, (tuple, list))
            else positive_int("multiple_of", multiple_of)
        )
        self.side = side

    def __getstate__(self) -> tuple[Any, ...]:
        return self.tensors, self.value, self.multiple_of, self.side

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.tensors, self.value, self.multiple_of, self.side = state

    def __repr__(self) -> str:
        style = f"{self.value!r}, multiple_of={self.multiple_of}, side={self.side!r}"
        return f"Pad(<{len(self.tensors)} tensors>, {style})"


def _plain_number(value: Any) -> Any:
    is_array = isinstance(value, (torch.Tensor, np.ndarray, np.generic))
    number = value.item() if is_array and math.prod(value.shape) == 1 else value
    if not isinstance(number, (numbers.Integral, float, complex)):
        raise TypeError(f"value must be a number, got {value!r}")
    return number


@dataclass(eq=False)
class Padded:
    """What a `Pad` arrives as. It is a pytree node, and can be copied again.

    Attributes:
        values: The items, padded to one shape and stacked.
        sizes: The shape of each item, as int64 of [items, rank].
        side: Where the padding is.

    Example:
        padded = start_copy(Pad([torch.rand(2, 80), torch.rand(1, 80)]), "cuda").get()
        assert padded.lengths.tolist() == [2, 1]
        assert padded.mask().tolist() == [[True, True], [True, False]]
    """

    values: torch.Tensor
    sizes: torch.Tensor
    side: Side = "right"

    @property
    def lengths(self) -> torch.Tensor:
        """The size of each item's first dimension."""
        return self.sizes[:, 0]

    def mask(self, dim: int = 0) -> torch.Tensor:
        """Booleans of [items, the padded size of the items' `dim`], true where there is data.

        Raises:
            IndexError: The items have no dimension `dim`.
        """
        try:  # A tracer could not follow a branch on the rank.
            size = self.values.shape[1:][dim]
        except IndexError:
            rank = self.sizes.shape[1]
            raise IndexError(
                f"dim must be from {-rank} to {rank - 1} for items of rank {rank}, got {dim}"
            ) from None
        sizes = self.sizes[:, dim, None]
        places = torch.arange(size, device=sizes.device)
        return places < sizes if self.side == "right" else places >= size - sizes


def register_padded() -> None:
    if (pytree := _compat.tensors.pytree()) is None:
        return
    keys = pytree.GetAttrKey("values"), pytree.GetAttrKey("sizes")
    pytree.register_pytree_node(
        Padded,
        _flatten,
        _unflatten,
        serialized_type_name="mtc_loader.Padded",
        flatten_with_keys_fn=lambda x: (list(zip(keys, _flatten(x)[0], strict=True)), x.side),
    )


def _flatten(padded: Padded) -> tuple[list[torch.Tensor], Side]:
    return [padded.values, padded.sizes], padded.side


def _unflatten(children: Iterable[Any], side: Side) -> Padded:
    values, sizes = children
    return Padded(values, sizes, side)


def open_padded(padded: Padded) -> tuple[list[Any], list[Any], Callable[[list[Any], Any], Any]]:
    """Opens a Padded for the walk. As in a Pad, `exclude` and `dtype` cannot name its parts."""
    children, side = _flatten(padded)
    return children, [PADDED_VALUES, PADDED_SIZES], functools.partial(_rebuild, side)


def _rebuild(side: Side, children: list[Any], _device: object) -> Padded:
    return _unflatten(children, side)


def new_pad(tensors: list[Any], style: Style) -> Pad:
    value, multiple_of, side = style
    return Pad(tensors, value, multiple_of=multiple_of, side=side)


def plan_padding(
    style: Style, rank: int, dtype: torch.dtype, cast: torch.dtype, casts_fill: bool
) -> tuple[tuple[int, ...], bool, int]:
    """The multiple for each dimension, whether to pad in front, and the bits of the fill."""
    value, multiple_of, side = style
    fill = _fill_bits(value, repr(value), dtype, cast, casts_fill)
    return _multiples(multiple_of, rank), side == "left", fill


@functools.lru_cache(maxsize=256)
def _fill_bits(value: Any, _spelling: str, dtype: Any, cast: Any, casts_fill: bool) -> int:
    """The bits that fill the padding. `_spelling` lets the cache tell 0.0 from -0.0."""
    fill = fill_of(value, dtype, cast)
    raw = (fill.to(cast) if casts_fill else fill).view(torch.uint8)
    return int.from_bytes(bytes(raw.tolist()), sys.byteorder)


def fill_of(value: Any, dtype: torch.dtype, cast: torch.dtype) -> torch.Tensor:
    for each in (dtype, cast):
        if not _holds(each, value):
            raise ValueError(f"the Pad's value {value!r} does not fit {each}")
    return torch.full((1,), value if dtype.is_complex else value.real, dtype=dtype, device="cpu")


def _holds(dtype: torch.dtype, value: Any) -> bool:
    """Whether the dtype can hold the value. A floating-point dtype may round it."""
    if value.imag != 0 and not dtype.is_complex:
        return False
    if dtype.is_floating_point or dtype.is_complex:
        parts = (value.real, value.imag)
        if any(math.inf > abs(part) > torch.finfo(dtype).max for part in parts):
            return False
        stored = torch.tensor(value.real, dtype=torch.float64, device="cpu").to(dtype).item()
        return cmath.isinf(stored) == math.isinf(value.real)
    limits = None if dtype == torch.bool else torch.iinfo(dtype)
    least, most = (limits.min, limits.max) if limits else (0, 1)
    return bool(least <= value.real <= most and value.real == int(value.real))


def _multiples(multiple_of: int | tuple[int, ...], rank: int) -> tuple[int, ...]:
    multiples = (multiple_of, *[1] * (rank - 1)) if isinstance(multiple_of, int) else multiple_of
    if len(multiples) != rank:
        raise ValueError(f"multiple_of={multiple_of} is not for items of {rank} dimensions")
    if max(multiples) > _LARGEST_BYTES:
        raise ValueError("the padded array would be larger than the limit of 1 TiB")
    return multiples


def padded_shape(shapes: Sequence[Sequence[int]], multiple_of: Any, rank: int) -> list[int]:
    return [
        -(-max((shape[dim] for shape in shapes), default=0) // multiple) * multiple
        for dim, multiple in enumerate(_multiples(multiple_of, rank))
    ]


def place_in(padded: Sequence[int], shape: Sequence[int], side: Side) -> tuple[slice, ...]:
    """Where an item of this shape lies in its padded one."""
    spans = zip(shape, padded, strict=True)
    return tuple(slice(0, n) if side == "right" else slice(size - n, size) for n, size in spans)


def pad_plainly(tensors: tuple[Any, ...], style: Style) -> tuple[torch.Tensor, torch.Tensor]:
    """Pads with PyTorch what the engine cannot, and raises for items that are not valid."""
    value, multiple_of, side = style
    items = [_as_tensor(index, item) for index, item in enumerate(tensors)]
    rank = 1 if isinstance(multiple_of, int) else len(multiple_of)
    nothing = torch.empty([0] * rank, dtype=torch.float32, device="cpu")
    first = next((item for item in items if item.numel()), items[0] if items else nothing)
    _require_alike(items, first)
    shape = padded_shape([item.shape for item in items], multiple_of, first.ndim)
    if len(items) * math.prod(shape) * first.itemsize > _LARGEST_BYTES:
        raise ValueError("the padded array would be larger than the limit of 1 TiB")
    fill = fill_of(value, first.dtype, first.dtype).item()
    values = torch.full([len(items), *shape], fill, dtype=first.dtype, device=first.device)
    for index, item in enumerate(items):
        values[index][place_in(shape, item.shape, side)] = item
    sizes = torch.tensor([item.shape for item in items], dtype=torch.int64, device="cpu")
    return values, sizes.view(len(items), first.ndim)


def _as_tensor(index: int, item: Any) -> torch.Tensor:
    if isinstance(item, np.ndarray):
        return torch.from_numpy(np.array(item, dtype=item.dtype.newbyteorder("=")))
    if not isinstance(item, torch.Tensor):
        raise TypeError(
            f"the Pad's item {index} is a {type(item).__name__}, and no tensor or array"
        )
    return item


def _require_alike(items: list[torch.Tensor], first: torch.Tensor) -> None:
    if first.ndim == 0:
        raise ValueError("the Pad's items have no dimension to pad; stack them")
    model = next((index for index, item in enumerate(items) if item is first), 0)
    for index, item in enumerate(items):
        # An item without values has no say in the dtype.
        dtype = item.dtype if item.numel() else first.dtype
        for fact, its, firsts in (("rank", item.ndim, first.ndim), ("dtype", dtype, first.dtype)):
            if its != firsts:
                raise ValueError(
                    f"the Pad's item {index} has {fact} {its}, but item {model} has {firsts}"
                )
