"""Reads a source's batches, and copies them to the device on their way to the consumer."""

from .adapters import Adapter, Wrapping, register, wrapping_of
from .prefetcher import Prefetcher, inner_prefetcher, pipeline_of, rebuilt, source_inside
from .stats import PrefetchStats

__all__ = [
    "Adapter",
    "PrefetchStats",
    "Prefetcher",
    "Wrapping",
    "inner_prefetcher",
    "pipeline_of",
    "rebuilt",
    "register",
    "source_inside",
    "wrapping_of",
]
