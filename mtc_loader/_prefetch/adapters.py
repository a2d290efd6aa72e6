"""How other libraries' loaders and trainers tell a prefetcher what it must know about them."""

from collections.abc import Generator
from typing import Any, NamedTuple

from .._containers import FrameworkRules
from .._devices import DeviceLike


class Wrapping(NamedTuple):
    """The attributes in which a wrapping loader keeps its inner loader and its device."""

    inner: str
    device: str
    #: Where the framework wants the batches, and what it would have moved there.
    target: DeviceLike
    rules: FrameworkRules
    #: Whether the wrapping loader joins and splits its inner loader's batches.
    regroups: bool = False


class Adapter:
    """Describes one library's loaders. Each default is right for a source that it does not know."""

    def wrapping_of(self, source: object) -> Wrapping | None:
        """Describes a loader that moves its batches itself, and so needs the prefetcher inside."""
        return None

    def loader_behind(self, source: object) -> Any:
        """The DataLoader whose batches this source is known to pass on unread, or None."""
        return None

    def keeper_of(self, source: object) -> tuple[object, str] | None:
        """The object and the attribute that keep the iterator of `loader_behind(source)`."""
        return None

    def loaders_inside(self, source: object) -> list[Any]:
        """DataLoaders, and nodes with workers, whose batches this source may look at."""
        return []

    def forbids_asking_yet(self, source: object) -> bool:
        """Whether `state_dict()` before the next batch would change the batches that follow."""
        return False

    def repositions_at_iter(self, source: object) -> bool:
        """Whether a loaded state changes neither the loop nor `state_dict()` until `iter()`."""
        return False

    def get_ready(self, holder: object, rules: FrameworkRules | None) -> None:
        """Is called as a prefetcher around a DataLoader is made. Patches may last with `holder`."""

    def before_iter(self, holder: object, loader: object) -> bool:
        """Is called by `iter()` of the user's prefetcher around a DataLoader. It may warn or raise.

        Returns whether this `iter()` might be a trial that is never read.
        """
        return False


ADAPTERS: list[Adapter] = []


def register(adapter: Adapter) -> None:
    ADAPTERS.append(adapter)


def wrapping_of(source: object) -> Wrapping | None:
    return next(filter(None, (adapter.wrapping_of(source) for adapter in ADAPTERS)), None)


def iterate_around(loader: Any, wrapping: Wrapping, inner: Any) -> Generator[Any, None, None]:
    """Iterates a wrapping loader with `inner` in place of its own inner loader."""
    attributes = vars(loader)
    # With no device, the wrapping loader does not walk the batch a second time.
    ours = {wrapping.inner: inner, wrapping.device: None}
    ours = {name: value for name, value in ours.items() if name in attributes}
    batches = iter(loader)
    while True:
        theirs = {name: attributes[name] for name in ours}
        try:
            attributes.update(ours)
            batch = next(batches)
        except StopIteration:
            return
        finally:
            attributes.update(theirs)
        yield batch
        del batch
