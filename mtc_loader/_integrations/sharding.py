"""Frameworks shard DataLoaders alone, and would let every rank read all of a prefetcher."""

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset


def lacks_sharding(source: object) -> bool:
    if not isinstance(source, DataLoader) or isinstance(source.dataset, IterableDataset):
        return False
    samplers = (source.sampler, getattr(source.batch_sampler, "sampler", None))
    return not any(isinstance(sampler, DistributedSampler) for sampler in samplers)
