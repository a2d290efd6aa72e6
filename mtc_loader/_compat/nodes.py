"""The private names of torchdata's nodes."""

import inspect
from typing import Any

from .probes import find, has, loaded

MAPPERS_CONTEXT = "_mp_context"


def iterator_attribute(wrapper: object) -> str | None:
    """Where an IterableWrapper keeps the iterator of its iterable."""
    return "_it" if has(wrapper, "_it") else None


def process_mapper(node: object) -> Any:
    """The part of a ParallelMapper that starts processes from its `MAPPERS_CONTEXT`, or None."""
    cls = loaded("torchdata.nodes.map", "_ParallelMapperImpl")
    for path in ("_it", "_it.source"):
        part = find(node, path)
        if type(part) is cls and part.method == "process" and has(part, MAPPERS_CONTEXT):
            return part
    return None


def mapper_arguments(target: Any, args: tuple[Any, ...]) -> dict[str, Any] | None:
    """A ParallelMapper process's arguments by name. It queues what `udf` returns, unread."""
    loop = loaded("torchdata.nodes._apply_udf", "_apply_udf")
    names = list(inspect.signature(loop).parameters) if loop and loop is target else []
    is_known = len(names) == len(args) and "udf" in names
    return dict(zip(names, args, strict=True)) if is_known else None
