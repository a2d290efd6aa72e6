"""PyTorch Geometric's private names."""

from .probes import MISSING, find, has


def flattens_whole(index: object) -> bool:
    """For PyG's indices: whether `__tensor_flatten__` names every tensor that `.to()` moves."""
    has_transpose = hasattr(index, "sort_order")
    caches = find(index, "_T_index", [MISSING]) if has_transpose else []
    return has(index, "__tensor_flatten__") and all(cache is None for cache in caches)
