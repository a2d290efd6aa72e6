"""The private names of torchvision."""

from typing import Any

from .probes import loaded

_FUNCTIONAL = "torchvision.transforms.v2.functional"


def kernels_of(functional: str) -> dict[type, Any] | None:
    """The table in which v2's transforms look up a functional's kernel for each type."""
    registry = loaded(f"{_FUNCTIONAL}._utils", "_KERNEL_REGISTRY")
    return registry.get(loaded(_FUNCTIONAL, functional)) if isinstance(registry, dict) else None
