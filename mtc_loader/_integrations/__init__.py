"""Keeps a prefetcher right beside other libraries' loaders and trainers, without importing any."""

from .._prefetch import register
from .accelerate import AccelerateAdapter
from .lightning.adapter import LightningAdapter
from .loaders import LitdataAdapter, TimmAdapter, WebDatasetAdapter
from .torchdata import TorchdataAdapter


def install() -> None:
    loaders = (LitdataAdapter, TimmAdapter, TorchdataAdapter, WebDatasetAdapter)
    for kind in (AccelerateAdapter, LightningAdapter, *loaders):
        register(kind())
