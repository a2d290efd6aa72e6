"""The patches that put prefetchers into one run of a Lightning Trainer."""

import dataclasses
import inspect
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from ._extension import _C
from ._options import CPU, cuda_is_usable, make_spec, resolve_device
from ._pipeline import Settings
from ._prefetcher import Prefetcher, pipeline_of, prefetcher_with

_ABSENT = object()


def _is_overridden(obj: object, name: str) -> bool:
    module = getattr(getattr(obj, name, None), "__module__", None) or ""
    ours = module.startswith(("lightning.pytorch.", "pytorch_lightning."))
    return obj is not None and not ours


def _hook_is_overridden(trainer: Any, name: str) -> bool:
    return any(_is_overridden(obj, name) for obj in (trainer.lightning_module, trainer.datamodule))


class Run:
    """Wraps loaders in `process_dataloader`: after the distributed sampler, before any epoch."""

    @staticmethod
    def obstacle(trainer: Any) -> str | None:
        """Why batches must reach the device by the user's own means, if they must."""
        if _hook_is_overridden(trainer, "transfer_batch_to_device"):
            return "transfer_batch_to_device is overridden"
        if _is_overridden(trainer.strategy, "batch_to_device"):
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
        if not early:
            # It must also see the data as the loader made it.
            plain = settings.options._replace(convert_numpy=False)
            self._settings = dataclasses.replace(settings, device=CPU, options=plain)
        else:
            self._settings = dataclasses.replace(settings, device=self._device)
        self._late_options = settings.options
        self._batches_are_moved = early
        self._arrived: object = _ABSENT
        self._prefetchers: list[Prefetcher] = []
        self._holders: list[Any] = []
        self._logged_for: object = None
        self._logged = (0, 0.0)
        self._undo: list[tuple[object, str, object]] = []
        self._patch(trainer.strategy, "process_dataloader", self._wrap)
        self._patch(trainer.strategy, "batch_to_device", self._batch_to_device)
        self._patch(trainer.precision_plugin, "convert_input", self._note_arrival)

    def end(self) -> dict[int, Any]:
        """Returns, by its id, the state of each training loader that has run ahead of it."""
        combined = self._trainer.fit_loop._combined_loader
        ours = [] if combined is None else filter(self._is_ours, combined.flattened)
        pipelines = list(map(pipeline_of, ours))
        for owner, name, before in self._undo:
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)
        for prefetcher in self._prefetchers:
            prefetcher.close()
        for combined in [*self._holders, *(loop._combined_loader for loop in self._loops())]:
            if combined is not None:
                combined.flattened = [self._unwrapped(loader) for loader in combined.flattened]
        return {
            id(pipeline.source.iterable): snapshot.state
            for pipeline in pipelines
            if (snapshot := pipeline.snapshot) and snapshot.error is None
        }

    def log_wait(self, every: int) -> None:
        trainer = self._trainer
        combined = trainer.fit_loop._combined_loader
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
            for logger in trainer.loggers:
                logger.log_metrics({"prefetch/wait_ms": wait_ms}, step=trainer.global_step)

    def _patch(self, owner: object, name: str, method: Callable[..., Any]) -> None:
        self._undo.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, partial(method, getattr(owner, name)))

    def _loops(self) -> list[Any]:
        trainer = self._trainer
        fit = trainer.fit_loop
        evaluations = [fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]
        return [fit, *evaluations, trainer.predict_loop]

    def _is_ours(self, loader: object) -> bool:
        return any(loader is prefetcher for prefetcher in self._prefetchers)

    def _unwrapped(self, loader: Any) -> Any:
        return pipeline_of(loader).source.iterable if self._is_ours(loader) else loader

    def _wrap(self, original: Callable[[Any], Any], loader: Any) -> Any:
        if self._is_ours(loader):
            return loader  # A CombinedLoader of the user's comes back on a reload.
        loader = original(loader)
        if isinstance(loader, Prefetcher):
            self._batches_are_moved = False
            return loader
        self._release_replaced()
        prefetcher = prefetcher_with(loader, self._settings)
        pipeline_of(prefetcher).count_limit = partial(self._batches_left, id(prefetcher))
        self._prefetchers.append(prefetcher)
        return prefetcher

    def _release_replaced(self) -> None:
        """Frees the workers' memory of loaders that a reload has put out of use."""
        current = [loop._combined_loader for loop in self._loops()]
        for combined in [held for held in self._holders if all(held is not c for c in current)]:
            self._holders.remove(combined)
            retired = [loader for loader in combined.flattened if self._is_ours(loader)]
            combined.flattened = [self._unwrapped(loader) for loader in combined.flattened]
            for prefetcher in retired:
                prefetcher.close()
                self._prefetchers.remove(prefetcher)

    def _batches_left(self, prefetcher: int) -> float:
        """How many more batches this epoch takes. To read more would lose a stream's items."""
        trainer = self._trainer
        for loop in self._loops():
            combined = loop._combined_loader
            loaders = [] if combined is None else list(map(id, combined.flattened))
            if prefetcher in loaders:
                break
        else:
            return 0
        if all(held is not combined for held in self._holders):
            self._holders.append(combined)
        limits = combined.limits or [math.inf] * len(loaders)
        if combined._mode == "sequential":
            return float(limits[loaders.index(prefetcher)])
        total = min(limits) if combined._mode == "min_size" else max(limits)
        if loop is not trainer.fit_loop:
            return float(total - getattr(combined._iterator, "_idx", 0))
        left = total - getattr(loop._data_fetcher, "fetched", 0)
        if trainer.max_steps >= 0:
            steps = trainer.max_steps - trainer.global_step
            left = min(left, steps * trainer.accumulate_grad_batches)
        return float(left)

    def _note_arrival(self, original: Callable[[Any], Any], batch: Any) -> Any:
        """Every loop calls this on a batch that it has fetched, just before batch_to_device."""
        batch = original(batch)
        if ".loops." in sys._getframe(1).f_globals.get("__name__", ""):
            self._arrived = batch
        return batch

    def _batch_to_device(
        self, original: Callable[..., Any], batch: Any, device: Any = None, dataloader_idx: int = 0
    ) -> Any:
        arrived, self._arrived = self._arrived, _ABSENT
        if arrived is _ABSENT or device is not None:
            return original(batch, device, dataloader_idx)
        if batch is not arrived or not self._batches_are_moved:
            spec = make_spec(self._device, False, *self._late_options)
            batch = _C.copy_batch(batch, spec, True, False, cuda_is_usable(self._device)).take()
        module = self._trainer.lightning_module
        return module._call_batch_hook("on_after_batch_transfer", batch, dataloader_idx)
