"""The private names of Lightning's Trainer and of Fabric."""

import sys
from typing import Any, NamedTuple

from .probes import find, has, loaded

_LOOP_KINDS = ("fit", "evaluation", "prediction")
_NEEDS_SAMPLER = "_requires_distributed_sampler"


def fabric_attributes(loader: object) -> tuple[str, str] | None:
    """Where a Fabric loader keeps its inner loader and its device. None for any other object."""
    for package in ("lightning.fabric", "lightning_fabric"):
        cls = loaded(f"{package}.wrappers", "_FabricDataLoader")
        if cls and isinstance(loader, cls) and has(loader, "_dataloader", "_device"):
            return "_dataloader", "_device"
    return None


class SetUpSteps(NamedTuple):
    """What a Trainer does with a loader before any hook sees it, as owners and names."""

    #: The functions that call `iter()` as a trial. Each takes `(loader, ...)`.
    trials: list[tuple[Any, str]]
    #: The method that adds a sampler where one is needed. It takes `(connector, loader, ...)`.
    preparing: tuple[Any, str]
    #: The function that makes a loader with another sampler. It takes `(loader, ...)`.
    rebuilding: tuple[Any, str]


def loader_set_up_steps(package: str) -> SetUpSteps | None:
    loops = [sys.modules.get(f"{package}.loops.{kind}_loop") for kind in _LOOP_KINDS]
    module = sys.modules.get(f"{package}.trainer.connectors.data_connector")
    connector = find(module, "_DataConnector")
    trial, prepare, update = (
        "_check_dataloader_iterable",
        "_prepare_dataloader",
        "_update_dataloader",
    )
    is_known = has(connector, prepare, _NEEDS_SAMPLER) and has(module, update)
    if is_known and all(has(loop, trial) for loop in loops):
        return SetUpSteps([(loop, trial) for loop in loops], (connector, prepare), (module, update))
    return None


def would_add_sampler(connector: object, loader: object) -> bool:
    return bool(find(connector, _NEEDS_SAMPLER)(loader))


def loops_of(trainer: Any) -> list[Any]:
    fit = trainer.fit_loop
    evaluations = [fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]
    return [fit, *evaluations, trainer.predict_loop]


#: The fit loop calls this once it has its loaders, just before it makes their iterators.
BEFORE_FIT_ITERATES = "_load_combined_loader_states"


def can_follow(trainer: Any) -> bool:
    """Whether `combined_loader`, `after_transfer` and `BEFORE_FIT_ITERATES` work here."""
    loops = loops_of(trainer)
    hooks = has(trainer.lightning_module, "_call_batch_hook", "_apply_batch_transfer_handler")
    has_loaders = all(has(loop, "_combined_loader", "setup_data") for loop in loops)
    return hooks and has_loaders and has(trainer.fit_loop, BEFORE_FIT_ITERATES)


def running_iterators(combined: object) -> list[Any]:
    """The list in which a CombinedLoader keeps the iterators of the epoch that it has begun."""
    return find(combined, "_iterator.iterators", [])  # type: ignore[no-any-return]


def combined_loader(loop: object) -> Any:
    """The loop's CombinedLoader, which is None until the loop has been set up."""
    return find(loop, "_combined_loader")


def after_transfer(module: object, batch: Any, dataloader_idx: int) -> Any:
    return find(module, "_call_batch_hook")("on_after_batch_transfer", batch, dataloader_idx)


def loaders_in_step(trainer: object) -> Any:
    """The running loop's loaders, in the structure of its batches. None if they take turns."""
    combined = combined_loader(find(trainer, "_active_loop"))
    return None if combining_mode(combined) in (None, "sequential") else combined.iterables


def logging_step(trainer: Any) -> int:
    """Loggers count the batches that stepped. `global_step` counts every optimizer's steps."""
    return int(find(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))


def combining_mode(combined: object) -> str | None:
    return find(combined, "_mode")  # type: ignore[no-any-return]
