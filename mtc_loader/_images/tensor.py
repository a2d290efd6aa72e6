"""A tensor of images whose pixels have not been made."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .. import _compat
from .._devices import CPU
from . import demand
from .contents import Contents, Picture, Stack, item_of
from .disguise import Disguised
from .tables import DTYPES, Outcome, class_of_results, key_of

_COMPUTED = (
    "Pillow made images whose tensor was given to {}(), which is not deferred. Geometry and "
    "colours are deferred in front of the conversion to a tensor."
)


_untraced = _compat.tensors.untraced(lambda function, *args: function(*args))


class _TensorDisguise(Disguised, type(torch.Tensor)):  # type: ignore[misc]
    pass


class DeferredTensor(torch.Tensor, metaclass=_TensorDisguise):  # type: ignore[metaclass]
    """It has a shape and no memory. Any use that is not recorded computes it, and from then on this
    object passes every use on to the real tensor. What evades `__torch_function__` reaches
    `__torch_dispatch__`.
    """

    plain_class = torch.Tensor
    #: Whether this process has ever made one.
    is_in_use = False

    @functools.cached_property
    def contents(self) -> Contents:
        """Only `real.as_subclass(type(deferred))` makes an instance without contents."""
        return Contents.of_real(_compat.tensors.plain_alias(self))

    @functools.cached_property
    def _real(self) -> torch.Tensor:
        real = self.contents.computed()
        return (
            real.detach()
            if self.plain_class is torch.Tensor
            else real.as_subclass(self.plain_class)
        )

    def is_pending(self) -> bool:
        return self.contents.recipe is not None

    def computed(self) -> torch.Tensor:
        return self._real

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.contents.shape if self.is_pending() else self._real.shape

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.contents.dtype if self.is_pending() else self._real.dtype

    def as_subclass(self, cls: Any) -> Any:
        plain = cls.plain_class if isinstance(cls, Disguised) else cls
        alias = wrap(self.contents, plain) if self.is_pending() else None
        return _computed(self, "as_subclass").as_subclass(plain) if alias is None else alias

    def untyped_storage(self) -> torch.UntypedStorage:
        return _computed(self, "untyped_storage").untyped_storage()  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _computed(self, "pickle").__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return _untraced(cls.__torch_dispatch__, func, types, args, kwargs)
        kwargs = kwargs or {}
        record = _RECORDED.get(func)
        if record is not None and (result := record(func, args, kwargs)) is not NotImplemented:
            return result
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name = getattr(func, "__name__", "an operator")
        return func(*_computed(args, name), **_computed(kwargs or {}, name))


def _computed(value: Any, user: str) -> Any:
    """The value with real tensors in the place of deferred ones."""
    if isinstance(value, DeferredTensor):
        if value.is_pending():
            demand.note(_COMPUTED.format(user), value.shape[:-3].numel())
        return value.computed()
    if isinstance(value, (list, tuple)):
        items = [_computed(item, user) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return items if isinstance(value, list) else tuple(items)
    return {key: _computed(x, user) for key, x in value.items()} if type(value) is dict else value


def _is_known_class(cls: type) -> bool:
    return cls is torch.Tensor or cls is _compat.loaded("torchvision.tv_tensors", "Image")


@functools.cache
def _maker_for(plain: type) -> Callable[..., Any] | None:
    make = _compat.tensors.wrapper_maker()
    if make is None or not _is_known_class(plain):
        return None
    DeferredTensor.is_in_use = True
    if plain is torch.Tensor:
        return functools.partial(make, DeferredTensor, device=CPU)
    cls = _TensorDisguise(plain.__name__, (DeferredTensor, plain), {"plain_class": plain})
    return functools.partial(make, cls, device=CPU)


def wrap(contents: Contents, plain: type) -> Any:
    """A deferred tensor that stands for one of the class `plain`, or None if there can be none."""
    if (make := _maker_for(plain)) is None:
        return None
    tensor = make(contents.shape, contents.strides, dtype=contents.dtype)
    tensor.contents = contents
    return tensor


def _picture_of(tensor: Any) -> Picture | None:
    recipe = tensor.contents.recipe if isinstance(tensor, DeferredTensor) else None
    return recipe if isinstance(recipe, Picture) else None


def on_each_element(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Records a function of one image that treats each element alone, or gives NotImplemented."""
    if is_dynamo_compiling() or not args or (picture := _picture_of(tensor := args[0])) is None:
        return NotImplemented
    try:
        key: Hashable = func, *kwargs, *map(key_of, (*args[1:], *kwargs.values()))
    except TypeError:
        return NotImplemented

    def apply(operand: torch.Tensor) -> Any:
        return func(operand, *args[1:], **kwargs)

    outcome: Outcome | None = picture.table.after(tensor.plain_class, key, apply)
    if outcome is None or _maker_for(outcome.cls) is None:
        return NotImplemented
    patches = picture.patches and tuple((place, apply(x.clone())) for place, x in picture.patches)
    changed = Picture(picture.steps, outcome.table, patches)
    if not outcome.is_alias:
        return wrap(Contents.of_picture(changed, tensor.contents.shape), outcome.cls)
    tensor.contents.recipe = changed
    return tensor if outcome.is_operand else wrap(tensor.contents, outcome.cls)


def _arithmetic(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """With `alpha`, vector code would round otherwise than the rest of a loop does."""
    return on_each_element(func, args, kwargs) if len(args) == 2 and not kwargs else NotImplemented


def _fact(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not args or not isinstance(args[0], DeferredTensor) or not args[0].is_pending():
        return NotImplemented
    with _compat.tensors.without_overrides():
        return func(*args, **kwargs)


def _is_plain(value: Any) -> bool:
    is_tensor = _is_known_class(type(value)) and value.layout == torch.strided
    return is_tensor and value.is_cpu and not (value.requires_grad or value.is_nested)


def _write_rectangle(_func: Any, args: Any, _kwargs: dict[str, Any]) -> Any:
    tensor, index, value = args
    picture = _picture_of(tensor)
    if picture is None or not (type(value) in (int, float) or _is_plain(value)):
        return NotImplemented
    match index:
        case tuple((channels, slice(step=None) as down, slice(step=None) as across)) if (
            channels is ... or (type(channels) is slice and channels == slice(None))
        ):
            rows, columns = range(tensor.shape[1])[down], range(tensor.shape[2])[across]
        case _:
            return NotImplemented
    if not rows or not columns:
        return NotImplemented
    is_uniform = not torch.is_tensor(value) or all(size == 1 for size in value.shape[-2:])
    sizes = (3, 1, 1) if is_uniform else (3, len(rows), len(columns))
    values = torch.empty(sizes, dtype=tensor.dtype, device="cpu")
    values[...] = value
    place = 0, rows.start, columns.start, 3, len(rows), len(columns), is_uniform
    tensor.contents.recipe = picture._replace(patches=(*picture.patches, (place, values)))
    return None


def items_of(tensors: Sequence[Any]) -> list[Any] | None:
    """The items of tensors of one dtype, which are deferred or else plain. None if they are not."""
    items, dtype = [], getattr(tensors[0], "dtype", None)
    for each in tensors:
        if isinstance(each, DeferredTensor) and each.is_pending() and each.dtype == dtype:
            items += each.contents.items()
            continue
        real = each.computed() if isinstance(each, DeferredTensor) else each
        if not (_is_plain(real) and real.dtype == dtype and real.ndim == 3 and real.numel()):
            return None
        items.append(item_of(real))
    return items if dtype in DTYPES else None


def _stack(_func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors, *others = args or [None]
    along_first = [*others, kwargs.get("dim", 0)] in ([0], [0, 0]) and kwargs.get("out") is None
    if not along_first or not isinstance(tensors, (list, tuple)):
        return NotImplemented
    pending = [x for x in tensors if isinstance(x, DeferredTensor) and x.is_pending()]
    if not pending or len({getattr(x, "shape", None) for x in tensors}) > 1:
        return NotImplemented
    if (items := items_of(tensors)) is None:
        return NotImplemented
    shape = torch.Size([len(tensors), *pending[0].shape])
    classes = set(map(class_of_results, set(map(_plain_class, tensors)))) - {torch.Tensor}
    contents = Contents.of_stack(Stack(items), shape, pending[0].dtype)
    stacked = wrap(contents, classes.pop() if classes else torch.Tensor)
    return NotImplemented if stacked is None else stacked


def _plain_class(tensor: Any) -> Any:
    cls = tensor.plain_class if isinstance(tensor, DeferredTensor) else type(tensor)
    return cls if _is_known_class(cls) else torch.Tensor


def stack_or(otherwise: Callable[[Any], Any], samples: Sequence[Any]) -> Any:
    """A deferred stack of the samples, or else what `otherwise` makes of the real ones."""
    if not DeferredTensor.is_in_use:
        return otherwise(samples)
    stacked = _stack(None, (samples,), {})
    return otherwise(_computed(samples, "stack")) if stacked is NotImplemented else stacked


@contextlib.contextmanager
def stacking_deferred() -> Iterator[None]:
    """Has `default_collate` leave deferred samples deferred. In a worker it would compute them."""
    parts = _compat.dataloader.collation() if DeferredTensor.is_in_use else None
    if parts is None or parts.handlers.get(torch.Tensor) is not parts.stack:
        yield
        return

    def stack(samples: Any, **options: Any) -> Any:
        return stack_or(functools.partial(parts.stack, **options), samples)

    parts.handlers[torch.Tensor] = stack
    try:
        yield
    finally:
        parts.handlers[torch.Tensor] = parts.stack


def _functions(names: str, owners: tuple[Any, ...] = (torch.Tensor, torch)) -> list[Any]:
    found = [getattr(owner, name, None) for owner in owners for name in names.split()]
    return [each for each in found if callable(each)]


_OPERATORS = "add sub mul div true_divide"
_PROPERTIES = (
    "shape ndim dtype device layout requires_grad is_cpu is_cuda is_nested is_sparse nbytes"
)
_RECORDED: dict[Any, Callable[[Any, Any, dict[str, Any]], Any]] = {
    **{getattr(torch.Tensor, name).__get__: _fact for name in _PROPERTIES.split()},
    **dict.fromkeys(_functions("size dim stride numel element_size __len__ is_contiguous"), _fact),
    **dict.fromkeys(_functions("is_floating_point is_complex"), _fact),
    **dict.fromkeys(_functions(f"{_OPERATORS} {_OPERATORS.replace(' ', '_ ')}_"), _arithmetic),
    **dict.fromkeys(_functions("__rsub__ __rdiv__ __rtruediv__"), _arithmetic),
    **dict.fromkeys(_functions("to type float double half bfloat16 cpu"), on_each_element),
    **dict.fromkeys(_functions("clone contiguous detach requires_grad_"), on_each_element),
    **dict.fromkeys(_functions("clamp clamp_ neg"), on_each_element),
    torch.Tensor.__setitem__: _write_rectangle,
    torch.stack: _stack,
}
