"""Prefetching for Lightning's Trainer, from `lightning` or `pytorch_lightning`."""

import importlib
import importlib.util
import warnings
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from . import _compat
from ._integrations.lightning.run import SavedLoaderState, TrainerRun
from ._options import PrefetchOptions, changes_batches, check, restored, stored, takes

__all__ = ["PrefetchCallback"]


def _callback_base() -> type:
    """A class that inherits each installed package's Callback, as a Trainer takes only its own."""
    packages = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
    bases = tuple(
        importlib.import_module(module).Callback
        for package, module in packages.items()
        if importlib.util.find_spec(package)
    )
    if not bases:
        raise ImportError("mtc_loader.lightning needs Lightning: pip install lightning")
    return type("Callback", bases, {})


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = _callback_base()


class PrefetchCallback(Callback):
    """Prefetches every loader of fit, validate, test and predict to the strategy's device.

    It takes the arguments of `Prefetcher`, but leaves NumPy arrays alone by default, as Lightning
    does. The mean wait for a training batch is logged as `prefetch/wait_ms`.

    Example:
        trainer = lightning.Trainer(callbacks=[PrefetchCallback()])
    """

    @takes(PrefetchOptions, convert_numpy=False)
    def __init__(self, **options: Unpack[PrefetchOptions]) -> None:
        """A bad option fails here, and not in the middle of a run.

        Args:

        Raises:
            TypeError: An option is unknown or has the wrong type.
            ValueError: An option's value is not valid.
            RuntimeError: As a run begins, where the callback would have to stand aside although
                it has been given `dtype`, `transform` or `out`.
        """
        given = {"convert_numpy": False, **options}
        self._settings = check(PrefetchOptions, given, "PrefetchCallback")
        # The keys are trainers' ids, since one trainer's hook may run another with this callback.
        self._runs: dict[int, TrainerRun] = {}
        self._states: dict[int, SavedLoaderState] = {}
        self._warned = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_settings": stored(self._settings), "_runs": {}, "_states": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _settings=restored(state["_settings"]), _runs={})
        vars(self).pop("_run", None)  # Pickles of commit 97c5ffb hold this attribute.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end_run(trainer)
        if stage == "fit":
            self._states = {}
        if obstacle := TrainerRun.obstacle(trainer):
            if changes_batches(self._settings):
                raise RuntimeError(
                    f"PrefetchCallback cannot apply dtype, transform or out, because {obstacle}."
                )
            if not self._warned and trainer.is_global_zero:
                warnings.warn(f"PrefetchCallback stands aside, because {obstacle}.", stacklevel=2)
            self._warned = True
        else:
            run = self._runs[id(trainer)] = TrainerRun(trainer, self._settings)
            if stage == "fit":
                run.adopt_early_loaders()

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if run := self._runs.get(id(trainer)):
            run.log_wait(every=trainer.log_every_n_steps)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if run := self._runs.get(id(trainer)):
            run.log_wait(every=1, is_over=True)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """After a run or its error, Lightning asks the bare loaders, which may have run ahead."""
        saved = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        if "combined_loader" not in saved or not self._states:
            return
        loaders = _compat.lightning.combined_loader(trainer.fit_loop).flattened
        stateful = [
            x for x in loaders if hasattr(x, "state_dict") and hasattr(x, "load_state_dict")
        ]
        for index, loader in enumerate(stateful):
            if (known := self._states.get(id(loader))) and known.holds_for(loader):
                saved["combined_loader"][index] = known.state

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end_run(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end_run(trainer)

    def _end_run(self, trainer: Any) -> None:
        if run := self._runs.pop(id(trainer), None):
            self._states = run.end() or self._states
