"""Decides what the C++ walk does with each type other than list, tuple and dict."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from .._extension import _C
from .._images import DeferredTensor
from .._padding import Pad, Padded, open_padded
from . import framework_only, libraries, records, registered, standard
from .protocol import Opener

T = TypeVar("T")

# The types that enforce_contiguity has found to hold nothing of interest.
opaque_types: set[type] = set()


def register_container(
    cls: type[T],
    flatten: Callable[[T], tuple[Iterable[Any], Any]],
    unflatten: Callable[[list[Any], Any], T],
    *,
    subclasses: bool = False,
) -> None:
    """Teaches the library a container, so that its tensors are packed with all the others.

    Args:
        cls: The type, which may be a tensor subclass. A later registration replaces an earlier one.
        flatten: `flatten(obj)` returns `(children, context)`. The children are a sequence, and
            have no names. For DataLoader workers, the context must pickle.
        unflatten: `unflatten(children, context)` returns a new object from the moved children.
        subclasses: Use these for its subclasses too, unless a nearer class is registered. The
            context must then tell `unflatten` which class to make.

    Raises:
        TypeError: `cls` is no class, or a function is not callable.
        ValueError: `cls` is a built-in type, or `torch.Tensor` itself.

    Example:
        class Cloud:
            def __init__(self, points, frame):
                self.points, self.frame = points, frame

        register_container(
            Cloud,
            flatten=lambda cloud: ([cloud.points], cloud.frame),
            unflatten=lambda children, frame: Cloud(children[0], frame),
        )
    """
    if not isinstance(cls, type):
        raise TypeError(f"cls must be a class, got {cls!r}")
    if cls in (list, tuple, dict, torch.Tensor, str, bytes, int, float, bool, type(None)):
        raise ValueError(f"{cls.__name__} is built in, and cannot be registered")
    if cls is object and subclasses:
        raise ValueError("object cannot be registered with its subclasses, which are everything")
    if not callable(flatten) or not callable(unflatten):
        raise TypeError("flatten and unflatten must be callable")
    registered.REGISTRY[cls] = (flatten, unflatten)
    (registered.INHERITED.add if subclasses else registered.INHERITED.discard)(cls)
    opaque_types.clear()


def classify_for_walk(cls: type, in_worker: bool) -> _C.Treatment | _C.Record | Opener:
    """The same as `classify`, but a record is described for C++."""
    if issubclass(cls, DeferredTensor):
        return _C.Treatment.IMAGES
    record = records.record_of(cls)  # type: ignore[arg-type]
    if issubclass(cls, Pad):
        return _C.Treatment.PAD
    # Each of these conditions can become true after `record_of` has cached the record.
    if (
        record is None
        or hasattr(cls, "to")
        or registered.owner_of(cls)
        or (cls not in standard.EXACT_TYPES and registered.is_pytree_node(cls))
        or (in_worker and standard.pickles_its_own_way(cls))
    ):
        return classify(cls, in_worker)
    return record


def classify(cls: type, in_worker: bool = False) -> _C.Treatment | Opener:
    if registered.owner_of(cls):
        return registered.open_registered
    if cls is Padded:
        return open_padded
    if cls is np.ndarray or cls is np.memmap:
        return _C.Treatment.NUMPY
    if issubclass(cls, (torch.nn.Module, torch.Size, np.ndarray, np.generic, str, bytes)):
        return _C.Treatment.UNTOUCHED
    if treatment := libraries.treatment_of(cls):
        return treatment
    if registered.is_pytree_node(cls) and cls not in standard.EXACT_TYPES:
        return registered.open_pytree_node
    if callable(getattr(cls, "to", None)):
        return _C.Treatment.OWN_TO
    if in_worker and standard.pickles_its_own_way(cls):
        return _C.Treatment.UNTOUCHED
    return standard.opener_for(cls) or _C.Treatment.UNTOUCHED


class FrameworkRules(NamedTuple):
    """A framework's rules for moving a batch. Each opens any Mapping, and calls any `.to()`."""

    opens_sequences: bool

    def classify(self, cls: type, in_worker: bool) -> _C.Treatment | _C.Record | Opener:
        """Classifies for a walk that replaces the framework's, and must move all that it would."""
        found = classify_for_walk(cls, in_worker)
        if found == _C.Treatment.UNTOUCHED or found is standard.open_mapping:
            return framework_only.treatment_of(cls, self.opens_sequences)
        return found
