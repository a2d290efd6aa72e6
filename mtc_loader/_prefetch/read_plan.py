"""Decides how one pass reads its source. No other code does.

The source's code runs when, and on the thread where, the plain loop would run it, unless the user
has asked for more. A loader's workers run ahead by themselves, so such a loader never needs that.
"""

import enum
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset

from .. import _compat
from .._options import USUAL_DEPTH
from .._ranks import world_size
from .source import Source
from .tables import is_table


class BatchForm(enum.Enum):
    """The form in which the source's iterator gives its batches."""

    BATCHES = "Ordinary batches, in memory that the program may write to again."
    WORKERS = "Ordinary batches, straight from worker processes."
    PACKETS = "Batches from worker processes, of which the packed ones stay in their slots."
    TABLE = "The numbers of a table's rows, which the engine gathers."


@dataclass(frozen=True)
class ReadPlan:
    form: BatchForm
    #: The sentence that `stats()` prints.
    reason: str
    #: By how many batches the source's own code may run early.
    lead: int = 0
    #: Only the iterator's first so many batches may be read early.
    limit: float = math.inf
    #: Whether a thread of ours reads the source.
    on_thread: bool = False
    #: How many batches that workers have finished are uploaded before they are asked for.
    uploads: int = 0
    #: The options that could make the pass faster, for `stats()` to suggest.
    untried_options: tuple[str, ...] = ()


def plan_for(source: Source, iterator: object, was_repositioned: bool = False) -> ReadPlan:
    """`was_repositioned` says that the source has been repositioned since it gave this iterator."""
    form, settings = _form_of(source, iterator), source.settings
    depth, background = settings["depth"] or USUAL_DEPTH, settings["background"]
    if source.has_worker_processes:
        return _plan_for_workers(source, form, depth)
    # A dataset may hold handles that are bound to a thread. A collective in the source must keep
    # its order among the step's. A list has no code to run, so a thread would only take the GIL.
    needs_background = source.is_loader or world_size() > 1
    is_list = type(source.iterable) in (list, tuple)
    in_trainer = source.rules is not None
    if not background and (in_trainer or settings["depth"] is None):
        suffices = not in_trainer and (is_list or (background is None and not needs_background))
        option = f"depth={USUAL_DEPTH}" if suffices else "background=True"
        return ReadPlan(form, "The source is read on demand.", untried_options=(option,))
    if was_repositioned and not source.is_plain_iterator:
        return ReadPlan(
            form,
            "The loop is read on demand, because its source was repositioned in the middle of it. "
            "Call load_state_dict(), reset() or seek() before iter().",
        )
    limit = _batches_before_last_draw(source)
    if limit == 0:
        return ReadPlan(
            form, "The source is read on demand, because its sampler's generator could be shared."
        )
    on_thread = not (needs_background or is_list) if background is None else background
    thread = "a thread of ours" if on_thread else "your thread"
    return ReadPlan(
        form,
        f"The source is read up to {depth} ahead, on {thread}.",
        lead=depth,
        limit=limit,
        on_thread=on_thread,
        untried_options=() if on_thread else ("background=True",),
    )


def _plan_for_workers(source: Source, form: BatchForm, depth: int) -> ReadPlan:
    # Pinned results come from another allocator than the memory of an early upload.
    uploads_early = form is BatchForm.PACKETS and not (source.pins and source.device.type == "cpu")
    reason = "The loader is asked for each batch when the loop asks"
    if uploads_early:
        reason += f", and up to {depth} that its workers have finished are uploaded ahead"
    return ReadPlan(
        form,
        f"{reason}.",
        uploads=depth if uploads_early else 0,
        untried_options=() if source.has_persistent_workers else ("persistent_workers=True",),
    )


def _form_of(source: Source, iterator: object) -> BatchForm:
    kind = source.device.type
    if source.passes_workers_on(iterator):
        packs = source.settings["pack_in_workers"] and kind in ("cpu", "cuda")
        return BatchForm.PACKETS if packs else BatchForm.WORKERS
    gathers = kind == "cuda" or (kind == "cpu" and not source.pins)
    is_gathered = gathers and source.is_loader and _compat.dataloader.hands_on_unread(iterator)
    return BatchForm.TABLE if is_gathered and is_table(iterator) else BatchForm.BATCHES


def _batches_before_last_draw(source: Source) -> float:
    """How many batches can be read early, so that a `break` leaves a sampler's generator alone.

    A RandomSampler shuffles as it begins, and once more as it runs out, which can be while the last
    batch is formed. Any other sampler's draws cannot be foreseen.
    """
    loader = source.loader
    if loader is None or isinstance(loader.dataset, IterableDataset):
        return math.inf
    try:
        length: float = len(loader) if source.is_loader else math.inf
    except (NotImplementedError, TypeError):
        length = math.inf
    samplers = _samplers_of(loader)
    sampler = samplers[-1]
    are_stock = all(type(x).__module__.startswith(("torch.", "torchdata.")) for x in samplers)
    owners = samplers if are_stock else [*samplers, loader]
    if not any(isinstance(getattr(x, "generator", None), torch.Generator) for x in owners):
        return length
    # A loader with a state may have resumed, and then has fewer batches left than its length.
    may_be_short = source.is_stateful and type(sampler).__module__.startswith("torch.")
    if length == math.inf or not are_stock or may_be_short:
        return 0
    rows = getattr(sampler, "data_source", None)
    draws_as_it_goes = rows is not None and (sampler.replacement or len(sampler) > len(rows))
    return 0 if draws_as_it_goes else max(length - 1, 0)


def _samplers_of(loader: Any) -> list[Any]:
    """The loader's sampler, and those inside it up to the first that has a generator."""
    samplers = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while not hasattr(outer := samplers[-1], "generator"):
        inner = getattr(outer, "batch_sampler", getattr(outer, "sampler", None))
        if inner is None or inner is outer:
            break
        samplers.append(inner)
    return samplers
