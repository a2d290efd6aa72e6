"""Keeps a prefetcher right beside other libraries' loaders and trainers, without importing any."""

from .._prefetch import register
from .accelerate import AccelerateAdapter
from .lightning import LightningAdapter
from .loaders import TimmAdapter, WebDatasetAdapter
from .torchdata import TorchdataAdapter


def install() -> None:
    kinds = (AccelerateAdapter, LightningAdapter, TimmAdapter, TorchdataAdapter, WebDatasetAdapter)
    for kind in kinds:
        register(kind())
