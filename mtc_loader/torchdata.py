"""A node of `torchdata.nodes` that moves its source's items to a device."""

from collections.abc import Iterator
from typing import Any

from torchdata.nodes import BaseNode, Loader
from torchdata.nodes.loader import LoaderIterator
from typing_extensions import TypeVar, Unpack

from ._devices import DeviceLike
from ._options import PrefetchOptions, check, takes
from ._prefetch import Prefetcher, PrefetchStats

__all__ = ["PrefetchNode"]

T_co = TypeVar("T_co", covariant=True, default=Any)


class PrefetchNode(BaseNode[T_co]):  # type: ignore[misc]
    """Yields the items of `source_node` on `device`. It reads them as a `Prefetcher` does.

    Its state is the source's own, as of the last item that it delivered. So a checkpoint loads
    into the graph with or without this node.

    Example:
        for batch in nodes.Loader(PrefetchNode(nodes.IterableWrapper(loader), "cuda")):
            train_step(batch)
    """

    @takes(PrefetchOptions)
    def __init__(
        self,
        source_node: BaseNode[Any],
        device: DeviceLike = None,
        **options: Unpack[PrefetchOptions],
    ) -> None:
        """Reads nothing until it is asked for an item.

        Args:
            source_node: Any node.
            device: The target. None is the current CUDA device, or the CPU where there is none.

        Raises:
            TypeError: `source_node` is no node, or an option is unknown or has the wrong type.
            ValueError: The device or an option's value is not valid, or `continues` is true.
        """
        super().__init__()
        if not isinstance(source_node, BaseNode):
            raise TypeError(
                f"source_node must be a node, got {type(source_node).__name__}. Wrap an iterable "
                "in torchdata.nodes.IterableWrapper."
            )
        settings: Any = check(PrefetchOptions, options, "PrefetchNode")
        if settings["continues"]:
            raise ValueError("continues cannot be True: reset() says where a node's epoch begins")
        self.source_node = source_node
        epochs = Loader(source_node, restart_on_stop_iteration=False)
        settings["continues"] = False
        self._prefetcher = Prefetcher(epochs, device, **settings)
        self._items: Iterator[T_co] = iter(())

    def reset(self, initial_state: dict[str, Any] | None = None) -> None:
        """Drops what was read ahead, and resets the source to its start or to the state."""
        super().reset(initial_state)
        self._items = iter(())
        state = {LoaderIterator.ROOT_KEY: initial_state, LoaderIterator.NUM_YIELDED_KEY: 0}
        self._prefetcher.load_state_dict(state)
        self._items = iter(self._prefetcher)

    def next(self) -> T_co:
        return next(self._items)

    def get_state(self) -> dict[str, Any]:
        state: dict[str, Any] = self._prefetcher.state_dict()[LoaderIterator.ROOT_KEY]
        return state

    def close(self) -> None:
        """Ends this epoch and frees what it holds. `reset()` begins another."""
        self._prefetcher.close()

    def stats(self) -> PrefetchStats:
        """Totals since it was made, as from a `Prefetcher`."""
        return self._prefetcher.stats()
