"""Reads a source ahead of its consumer, and copies its batches on the way."""

from .adapters import Adapter, Wrapping, register
from .pipeline import Host
from .prefetcher import Prefetcher, inner_prefetcher, pipeline_of
from .restarts import starts_afresh
from .stats import PrefetchStats

__all__ = [
    "Adapter",
    "Host",
    "PrefetchStats",
    "Prefetcher",
    "Wrapping",
    "inner_prefetcher",
    "pipeline_of",
    "register",
    "starts_afresh",
]
