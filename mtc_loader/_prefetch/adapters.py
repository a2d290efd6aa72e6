"""How other libraries' loaders and trainers tell a prefetcher what it must know about them."""

from collections.abc import Generator
from typing import Any, NamedTuple

from .._containers import Movement
from .._devices import DeviceLike


class Wrapping(NamedTuple):
    """The attributes in which a wrapping loader keeps its inner loader and its device."""

    inner: str
    device: str
    #: Where the framework wants the batches, and what it would have moved there.
    target: DeviceLike
    movement: Movement
    #: Whether it joins and splits its inner loader's batches.
    regroups: bool = False


class Adapter:
    """Each method has the answer of a library that does not care."""

    def wrapping_of(self, source: object) -> Wrapping | None:
        """For a loader that tells the training loop where it is, and so cannot be read ahead."""
        return None

    def loader_behind(self, source: object) -> Any:
        """The DataLoader whose batches this source is known to pass on unread, or None."""
        return None

    def keeper_of(self, source: object) -> str | None:
        """For such a source: the attribute in which it keeps the loader's iterator for ever."""
        return None

    def loaders_inside(self, source: object) -> list[Any]:
        """DataLoaders, and nodes with workers, whose batches this source may look at."""
        return []

    def starts_afresh(self, source: object) -> bool:
        """Whether `iter(source)` is known to begin at the beginning, whatever was read before."""
        return False

    def is_like_torchs(self, source: object) -> bool:
        """For a subclass of DataLoader: whether it iterates its sampler as DataLoader does."""
        return False

    def sampler_inside(self, sampler: object) -> Any:
        """For a sampler that only passes on, groups or skips the indices of another: that one."""
        return None

    def draws_at_its_start(self, sampler: object) -> bool:
        """Whether the sampler is known to use nothing of others after its first index."""
        return False

    def moves_only_next_pass(self, source: object, method: str) -> bool:
        """Whether this method of the source leaves the iterators that exist where they are."""
        return False

    def forbids_asking_yet(self, source: object) -> bool:
        """Whether `state_dict()` before the next batch would change the batches that follow."""
        return False

    def get_ready(self) -> None:
        """A prefetcher is being made."""

    def before_iter(self, source: object) -> bool:
        """May warn or raise. Returns whether this `iter()` might be a trial that is never read."""
        return False


ADAPTERS: list[Adapter] = []


def register(adapter: Adapter) -> None:
    ADAPTERS.append(adapter)


def wrapping_of(source: object) -> Wrapping | None:
    return next(filter(None, (adapter.wrapping_of(source) for adapter in ADAPTERS)), None)


def iterate_around(loader: Any, wrapping: Wrapping, inner: Any) -> Generator[Any, None, None]:
    """Iterates a wrapping loader with `inner` in place of its own inner loader."""
    attributes = vars(loader)
    # With no device it does not walk the batch a second time.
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
