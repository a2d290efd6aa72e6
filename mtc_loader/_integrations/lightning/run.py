"""The patches that put prefetchers into one run of a Lightning Trainer."""

import inspect
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ... import _compat
from ..._copy import last_steps
from ..._devices import CPU, cuda_is_usable, resolve_device
from ..._extension import _C
from ..._options import SHAPING, Settings, changes_batches
from ..._prefetch import Prefetcher, inner_prefetcher, pipeline_of
from .adapter import PACKAGES, RULES

_ABSENT = object()
_REGROUPED = (
    "PrefetchCallback applies dtype and transform to the batch of each loader, so "
    "on_before_batch_transfer must keep the structure in which the loaders are combined."
)
_MOVER_PARAMETERS = ["batch", "device", "dataloader_idx"]


def _is_overridden(obj: object, base: str, name: str) -> bool:
    method = getattr(obj, name, None)
    stock = [_compat.loaded(package, f"{base}.{name}") for package in PACKAGES]
    return obj is not None and getattr(method, "__func__", method) not in filter(None, stock)


def _hook_is_overridden(trainer: Any, name: str) -> bool:
    owners = (trainer.lightning_module, trainer.datamodule)
    return any(_is_overridden(owner, "LightningModule", name) for owner in owners)


def _is_known(trainer: Any) -> bool:
    """Whether we know this Lightning's hooks. Their order cannot be probed, so only 2.x counts."""
    own = [name for name in PACKAGES if isinstance(trainer, _compat.loaded(name, "Trainer") or ())]
    if not own or not str(_compat.loaded(own[0], "__version__")).startswith("2."):
        return False
    mover = _compat.loaded(own[0], "strategies.Strategy.batch_to_device")
    takes_ours = mover and list(inspect.signature(mover).parameters)[1:] == _MOVER_PARAMETERS
    converts = hasattr(trainer.precision_plugin, "convert_input")
    return bool(takes_ours and converts and _compat.lightning.can_follow(trainer))


class SavedLoaderState:
    """A loader's state as of the last batch that a run took."""

    def __init__(self, loader: object, state: Any) -> None:
        self.state = state
        iterator = _compat.dataloader.kept_iterator(loader)
        self._iterator = (
            weakref.ref(iterator) if _compat.dataloader.is_loaders_iterator(iterator) else None
        )

    def holds_for(self, loader: object) -> bool:
        """Whether the state still applies. An iterator that was made after the run is not ahead."""
        iterator = _compat.dataloader.kept_iterator(loader)
        is_same = self._iterator is not None and self._iterator() is iterator
        return is_same or not _compat.dataloader.is_loaders_iterator(iterator)


class TrainerRun:
    """Wraps each loop's loaders once Lightning has set them up.

    A CombinedLoader iterates its `flattened` list, and the Trainer shows users its `iterables`. The
    prefetchers are put into that list alone, and are taken out while Lightning sets loaders up.
    """

    @staticmethod
    def obstacle(trainer: Any) -> str | None:
        """Why batches must reach the device by the user's own means, if they must."""
        if not _is_known(trainer):
            return "it does not know the hooks of this version of Lightning"
        if _hook_is_overridden(trainer, "transfer_batch_to_device"):
            return "transfer_batch_to_device is overridden"
        if _is_overridden(trainer.strategy, "strategies.Strategy", "batch_to_device"):
            return "the strategy overrides batch_to_device"
        if trainer.strategy.root_device.type == "xla":
            return "XLA has a device loader of its own"
        for name in ("training_step", "validation_step", "test_step", "predict_step"):
            step = getattr(trainer.lightning_module, name)
            if "dataloader_iter" in inspect.signature(step).parameters:
                return f"{name} takes dataloader_iter, and so moves its batches itself"
        return None

    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer = trainer
        self._device = resolve_device(trainer.strategy.root_device)
        # That hook must see CPU data, so the upload waits until it has run.
        early = not _hook_is_overridden(trainer, "on_before_batch_transfer")
        self._prefetch_to = self._device if early else CPU
        # The hook must also see the data as the loader made it.
        unchanged = {"convert_numpy": False, **dict.fromkeys(SHAPING)}
        # Lightning's fetcher may take a batch while the step still has the last, so `out` waits.
        self._settings = settings | ({"out": None} if early else unchanged)
        self._all_settings = settings
        self._transform = last_steps(self._device, settings | {"out": None})
        self._write_out = last_steps(self._device, settings | {"transform": None})
        self._late_spec = _C.Spec(self._device, False, settings, classify=RULES.classify)
        self._moving_spec = _C.Spec(
            self._device, False, settings | {"dtype": None}, classify=RULES.classify
        )
        self._batches_are_moved = early
        self._arrived: object = _ABSENT
        self._arrival_is_moved = False
        self._prefetchers: list[Prefetcher[Any]] = []
        # By the prefetcher's id, what it has delivered and no loop has shown yet. Lightning's own
        # fetcher holds one batch back.
        self._delivered: dict[int, deque[Any]] = {}
        # Each CombinedLoader that is in use, with the prefetchers that we put into its list.
        self._holders: list[tuple[Any, list[Any]]] = []
        self._logged_for: object = None
        self._logged = (0, 0.0)
        self._undo: list[tuple[object, str, object]] = []
        for loop in _compat.lightning.loops_of(trainer):
            self._patch(loop, "setup_data", partial(self._set_up_data, loop))
        self._patch(
            trainer.fit_loop, _compat.lightning.BEFORE_FIT_ITERATES, self._before_fit_iterates
        )
        self._patch(trainer.strategy, "batch_to_device", self._batch_to_device)
        self._patch(trainer.precision_plugin, "convert_input", self._note_arrival)

    def adopt_early_loaders(self) -> None:
        """Wraps the loaders that `estimated_stepping_batches` has set up before the callback."""
        combined = _compat.lightning.combined_loader(self._trainer.fit_loop)
        if combined is None:
            return
        self._enter(combined)
        iterators = _compat.lightning.running_iterators(combined)
        for index, loader in enumerate(combined.flattened):
            if self._is_ours(loader) and len(iterators) == len(combined.flattened):
                pipeline_of(loader).source.adopted = iterators[index]
                iterators[index] = iter(loader)

    def end(self) -> dict[int, SavedLoaderState]:
        """Undoes the patches. Returns the states of the training loaders that are ahead, by id."""
        combined = _compat.lightning.combined_loader(self._trainer.fit_loop)
        ours = [] if combined is None else filter(self._is_ours, combined.flattened)
        pipelines = list(map(pipeline_of, ours))
        for owner, name, before in self._undo:
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)
        self._release([])
        return {
            id(pipeline.source.iterable): SavedLoaderState(
                pipeline.source.iterable, snapshot.restore()
            )
            for pipeline in pipelines
            if (snapshot := pipeline.snapshot) and snapshot.error is None
        }

    def log_wait(self, every: int, is_over: bool = False) -> None:
        """Logs the mean wait. Once the run `is_over`, Lightning has counted its last step."""
        trainer = self._trainer
        combined = _compat.lightning.combined_loader(trainer.fit_loop)
        ours = [loader for loader in combined.flattened if self._is_ours(loader)]
        totals = [pipeline_of(loader).totals for loader in ours]
        batches = max((total.batches for total in totals), default=0)
        seconds = sum(total.wait_seconds for total in totals)
        if self._logged_for is not combined:
            self._logged_for, self._logged = combined, (0, 0.0)
        new_batches = batches - self._logged[0]
        if every > 0 and new_batches >= every:
            wait_ms = 1000 * (seconds - self._logged[1]) / new_batches
            self._logged = (batches, seconds)
            step = max(_compat.lightning.logging_step(trainer) - is_over, 0)
            for logger in trainer.loggers:
                logger.log_metrics({"prefetch/wait_ms": wait_ms}, step=step)

    def _patch(self, owner: object, name: str, method: Callable[..., Any]) -> None:
        self._undo.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, partial(method, getattr(owner, name)))

    def _combined_loaders(self) -> list[Any]:
        return list(
            map(_compat.lightning.combined_loader, _compat.lightning.loops_of(self._trainer))
        )

    def _is_ours(self, loader: object) -> bool:
        return any(loader is prefetcher for prefetcher in self._prefetchers)

    def _unwrapped(self, loader: Any) -> Any:
        return pipeline_of(loader).source.iterable if self._is_ours(loader) else loader

    def _set_up_data(self, loop: Any, original: Callable[[], None]) -> None:
        for combined, _ in self._holders:  # Two loops may share one CombinedLoader.
            self._leave(combined)
        original()
        for combined in self._combined_loaders():
            is_held = any(combined is held for held, _ in self._holders)
            if combined is not None and (
                is_held or combined is _compat.lightning.combined_loader(loop)
            ):
                self._enter(combined)

    def _before_fit_iterates(self, original: Callable[[], None]) -> None:
        self._enter(_compat.lightning.combined_loader(self._trainer.fit_loop))
        original()

    def _enter(self, combined: Any) -> None:
        self._release(self._combined_loaders())
        self._leave(combined)
        earlier = next((parts for held, parts in self._holders if held is combined), None)
        if earlier is None:
            self._holders.append((combined, earlier := [None] * len(combined.flattened)))
        for index, loader in enumerate(combined.flattened):
            if self._unwrapped(earlier[index]) is not loader:
                self._close(earlier[index])
                earlier[index] = self._wrap(loader)
        combined.flattened[:] = earlier

    def _leave(self, combined: Any) -> None:
        combined.flattened[:] = map(self._unwrapped, combined.flattened)

    def _release(self, in_use: list[Any]) -> None:
        """Frees the workers' memory of the other loaders, such as those that a reload replaced."""
        for holder in [x for x in self._holders if all(x[0] is not each for each in in_use)]:
            self._holders = [each for each in self._holders if each is not holder]
            self._leave(holder[0])
            for loader in holder[1]:
                self._close(loader)

    def _close(self, loader: Any) -> None:
        if self._is_ours(loader):
            loader.close()
            self._prefetchers = [each for each in self._prefetchers if each is not loader]
            self._delivered.pop(id(loader)).clear()

    def _wrap(self, loader: Any) -> Any:
        if isinstance(loader, Prefetcher):
            if changes_batches(self._all_settings):
                raise ValueError(
                    "PrefetchCallback cannot apply dtype, transform or out to a loader that is a "
                    "Prefetcher already. Pass the Trainer the loader itself."
                )
            return loader  # Its batches are never claimed, so Lightning moves them.
        prefetcher = inner_prefetcher(loader, self._prefetch_to, self._settings, RULES)
        delivered = self._delivered[id(prefetcher)] = deque(maxlen=2)
        pipeline_of(prefetcher).on_delivery = delivered.append
        self._prefetchers.append(prefetcher)
        return prefetcher

    def _note_arrival(self, original: Callable[[Any], Any], batch: Any) -> Any:
        """Every loop calls this on a batch that it has fetched, just before batch_to_device."""
        is_ours = batch is not None and self._claim(batch)
        batch = original(batch)
        if is_ours or (batch is not None and changes_batches(self._all_settings)):
            self._arrived, self._arrival_is_moved = batch, is_ours and self._batches_are_moved
        return batch

    def _claim(self, batch: Any) -> bool:
        """Whether `batch` is one that we delivered, or a container of only such batches."""
        for delivered in self._delivered.values():
            for index, candidate in enumerate(delivered):
                if candidate is batch:
                    for _ in range(index + 1):
                        delivered.popleft()
                    return True
        if not isinstance(batch, (Mapping, list, tuple)):
            return batch is None
        parts = batch.values() if isinstance(batch, Mapping) else batch
        return len(batch) > 0 and all(map(self._claim, parts))

    def _batch_to_device(
        self, original: Callable[..., Any], batch: Any, device: Any = None, dataloader_idx: int = 0
    ) -> Any:
        arrived, self._arrived = self._arrived, _ABSENT
        if arrived is _ABSENT or device is not None:
            return original(batch, device, dataloader_idx)
        if not self._arrival_is_moved:
            batch = self._shape_each(batch)
        elif batch is not arrived:
            batch = self._move(batch, self._moving_spec)
        if self._write_out is not None:
            batch = self._write_out(batch)
        return _compat.lightning.after_transfer(
            self._trainer.lightning_module, batch, dataloader_idx
        )

    def _shape_each(self, batch: Any) -> Any:
        """Moves a combined batch. As in a prefetcher, `dtype` and `transform` see one loader's."""
        if all(self._all_settings[name] is None for name in ("dtype", "transform")):
            return self._shape(batch)
        loaders, pytree = _compat.lightning.loaders_in_step(self._trainer), _compat.tensors.pytree()
        if loaders is None or pytree is None:
            return self._shape(batch)
        try:
            pytree.tree_map(lambda _loader, _part: None, loaders, batch)
        except ValueError as error:
            raise ValueError(_REGROUPED) from error
        # A loader that has ended before the others gives None.
        return pytree.tree_map(lambda _, x: x if x is None else self._shape(x), loaders, batch)

    def _shape(self, batch: Any) -> Any:
        batch = self._move(batch, self._late_spec)
        return batch if self._transform is None else self._transform(batch)

    def _move(self, batch: Any, spec: _C.Spec) -> Any:
        return _C.copy_batch(batch, spec, True, False, cuda_is_usable(self._device)).take()
