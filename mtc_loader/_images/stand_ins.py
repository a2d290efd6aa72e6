"""Puts functions that record in the place of those of Pillow and torchvision that make pixels."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from PIL import Image
from torch.utils.data import get_worker_info

from .. import _compat
from .._compat import loaded
from . import checks, demand
from .lazy import LazyImage, is_pending, is_recordable, then
from .replay import MODE, recording

#: It calls the function that it is given on the image, and returns that one's result.
Example = Callable[[Callable[..., Any], Image.Image], Any]


def calls(*argument_lists: Iterable[Any]) -> list[Example]:
    """The examples that call the function with an image, and then these arguments."""
    return [lambda call, image, rest=tuple(x): call(image, *rest) for x in argument_lists]  # type: ignore[misc]


@dataclass
class Recorded:
    """A function of an image that can be recorded.

    `record(real, image, ...)` gets the real function and its arguments, and returns its result
    deferred. For arguments that it cannot defer, it returns None or raises an error.
    """

    name: str
    record: Callable[..., Any]
    #: Before the first use, each must give the same result with and without recording.
    examples: Sequence[Example]

    def around(self, real: Callable[..., Any], is_method: bool = False) -> Callable[..., Any]:
        """A pending image's own methods record even outside a deferring transform."""
        is_exact = functools.cache(lambda: self._passes_check(real))

        @functools.wraps(real, updated=())
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if not (args and (is_method or MODE.is_recording) and is_recordable(args[0])):
                return real(*args, **kwargs)
            try:
                result = self.record(real, *args, **kwargs) if is_exact() else None
            except Exception:
                result = None  # The real function meets the same error, or none.
            if result is not None:
                return result
            why = "its arguments are not deferred" if is_exact() else "ours gives other pixels"
            demand.note(f"Pillow ran {self.name}() on images, because {why}.")
            if is_pending(args[0]):
                args[0].make_pixels()
            with recording(False):
                return real(*args, **kwargs)

        return stand_in

    def _passes_check(self, real: Callable[..., Any]) -> bool:
        record = functools.partial(self.record, real)
        with recording(False):
            images = [
                checks.noise((23, 17)),
                checks.noise((19, 29)).point(lambda x: x * x // 400 + 9),
            ]
            images[0].info["note"] = "kept"
            try:
                return all(
                    checks.agree(example(record, then(image, image.size, ())), example(real, image))
                    for image in images
                    for example in self.examples
                )
            except Exception:
                return False


class Shortcut(Recorded):
    """A function that only checks its arguments and passes them on to one that is recorded.

    For a small image, those layers take longer than the recording. Where `record` returns None,
    they run as ever.
    """

    def around(self, real: Callable[..., Any], is_method: bool = False) -> Callable[..., Any]:
        is_exact, record = functools.cache(lambda: self._passes_check(real)), self.record

        @functools.wraps(real, updated=())
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            # Asking about another class would load its file, which the real function may not do.
            is_loaded = args and (type(args[0]) is LazyImage or type(args[0]) is Image.Image)
            if not (is_loaded and MODE.is_recording and is_recordable(args[0]) and is_exact()):
                return real(*args, **kwargs)
            try:
                result = record(real, *args, **kwargs)
            except Exception:
                result = None  # The real function meets the same error, or none.
            return real(*args, **kwargs) if result is None else result

        return stand_in


class Wrapper(Protocol):
    def around(self, real: Callable[..., Any]) -> Callable[..., Any]: ...


@dataclass
class Place:
    """Where programs look a function up. `find()` gives a dict or a class, and the key in it."""

    find: Callable[[], tuple[Any, Any]]
    wrapper: Wrapper


def in_module(module: str, name: str, wrapper: Wrapper) -> Place:
    return Place(lambda: (loaded(module, "__dict__"), name), wrapper)


def in_v2(functional: str, kind: tuple[str, str], wrapper: Wrapper) -> Place:
    """The place of torchvision's kernel for a class, which is given by its module and its name."""
    return Place(lambda: (_compat.torchvision.kernels_of(functional), loaded(*kind)), wrapper)


def method(recorded: Recorded, for_decoded: bool) -> list[Place]:
    """Gives lazy images the method. With `for_decoded`, it also starts to defer other images."""
    setattr(LazyImage, recorded.name, recorded.around(getattr(Image.Image, recorded.name), True))
    return [Place(lambda: (Image.Image, recorded.name), recorded)] if for_decoded else []


#: A place's dict or class, its key, the real function and the stand-in.
_Exchange = tuple[Any, Any, Any, Any]


class Recorder:
    """Keeps the stand-ins in their places for as long as any thread runs a deferring transform.

    It takes no lock. A stand-in that is missing costs time, and one that stays is harmless.
    Changing the class of images slows all code that uses it, so a worker leaves the methods there.
    """

    def __init__(self, places: list[Place]) -> None:
        self._unfound = places
        self._modules_seen = 0
        self._running: list[None] = []
        self._in_dicts: list[_Exchange] = []
        self._methods: list[_Exchange] = []

    def run(self, transform: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if len(sys.modules) != self._modules_seen:
            self._find_places()
        skipped = Image.Image if args and is_pending(args[0]) else None  # It has its own methods.
        outer, MODE.is_recording = MODE.is_recording, True
        self._running.append(None)
        try:
            for owner, key, real, stand_in in self._in_dicts:
                if owner.get(key) is real:  # Somebody else may have replaced it.
                    owner[key] = stand_in
            for owner, key, real, stand_in in self._methods:
                if owner is not skipped and getattr(owner, key) is real:
                    setattr(owner, key, stand_in)
            if self._methods and skipped is None and get_worker_info() is not None:
                self._methods = []
            return transform(*args, **kwargs)
        finally:
            MODE.is_recording = outer
            self._running.pop()
            if not self._running:
                self._restore()

    def _restore(self) -> None:
        for owner, key, real, stand_in in self._in_dicts:
            if owner.get(key) is stand_in:
                owner[key] = real
        for owner, key, real, stand_in in self._methods:
            if getattr(owner, key) is stand_in:
                setattr(owner, key, real)

    def _find_places(self) -> None:
        places, self._unfound, self._modules_seen = self._unfound, [], len(sys.modules)
        for place in places:
            owner, key = place.find()
            is_class = isinstance(owner, type)
            if (real := (vars(owner) if is_class else owner or {}).get(key)) is None:
                self._unfound.append(place)
            else:
                entries = self._methods if is_class else self._in_dicts
                entries.append((owner, key, real, _unseen_by_torchscript(place.wrapper, real)))


def _unseen_by_torchscript(wrapper: Wrapper, real: Callable[..., Any]) -> Callable[..., Any]:
    stand_in: Any = wrapper.around(real)
    stand_in.__prepare_scriptable__ = lambda: real
    return stand_in  # type: ignore[no-any-return]
