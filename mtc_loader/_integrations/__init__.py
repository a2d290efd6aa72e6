"""Keeps a prefetcher right beside other libraries' loaders and trainers, without importing any."""

from .._prefetch import register
from .accelerate import AccelerateAdapter
from .lightning import LightningAdapter
from .torchdata import TorchdataAdapter


def install() -> None:
    for adapter in (AccelerateAdapter(), LightningAdapter(), TorchdataAdapter()):
        register(adapter)
