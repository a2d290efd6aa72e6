"""Reads a source ahead of its consumer, and copies its batches on the way."""

from .adapters import Adapter, Wrapping, register, wrapping_of
from .pipeline import Host
from .prefetcher import Prefetcher, inner_prefetcher, pipeline_of, rebuilt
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
    "rebuilt",
    "register",
    "starts_afresh",
    "wrapping_of",
]
