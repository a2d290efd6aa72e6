"""Looks through the samplers of a DataLoader."""

from typing import Any

from torch.utils import data

from .adapters import ADAPTERS

STOCK_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)
_DRAWING_AT_THE_START = [cls.__iter__ for cls in (*STOCK_SAMPLERS, list, tuple, range)]


def _inside(sampler: Any) -> Any:
    if getattr(type(sampler), "__iter__", None) is data.BatchSampler.__iter__:
        return sampler.sampler
    found = (adapter.sampler_inside(sampler) for adapter in ADAPTERS)
    return next((each for each in found if each is not None), None)


def chain_of(loader: Any) -> list[Any]:
    """The sampler that the loader iterates, and then each that is known to feed the one before."""
    chain = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while (inner := _inside(chain[-1])) is not None:
        chain.append(inner)
    return chain


def _has_a_generator(sampler: Any) -> bool:
    """For PyTorch's RandomSampler. Other loaders, or the step, may draw from that one too."""
    is_random = getattr(type(sampler), "__iter__", None) is data.RandomSampler.__iter__
    return is_random and sampler.generator is not None


def draws_at_its_end(loader: Any) -> bool:
    """Whether its sampler shuffles once more as it runs out, where others can tell."""
    return _has_a_generator(chain_of(loader)[-1])


def draws_at_its_start(loader: Any) -> bool:
    """Whether its order is settled, as far as others can tell, once its workers have begun."""
    sampler = chain_of(loader)[-1]
    if _has_a_generator(sampler) and (
        sampler.replacement or sampler.num_samples > len(sampler.data_source)
    ):
        return False
    is_stock = getattr(type(sampler), "__iter__", None) in _DRAWING_AT_THE_START
    return is_stock or any(adapter.draws_at_its_start(sampler) for adapter in ADAPTERS)
