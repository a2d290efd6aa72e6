"""Makes a function's tensor arguments contiguous, and tells where the copies come from."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast, overload

import torch
from torch.compiler import is_dynamo_compiling

from .._containers import opaque_types
from .._extension import _C
from .._signatures import signature_of
from .fixing import Fixer, fix_while_compiling
from .report import contiguity_report

__all__ = ["contiguity_report", "enforce_contiguity"]

F = TypeVar("F", bound=Callable[..., Any])
Parameter = inspect.Parameter


@overload
def enforce_contiguity(
    fn: F, *, parameters: Iterable[str] | None = ..., memory_format: torch.memory_format = ...
) -> F: ...
@overload
def enforce_contiguity(
    *, parameters: Iterable[str] | None = ..., memory_format: torch.memory_format = ...
) -> Callable[[F], F]: ...
def enforce_contiguity(
    fn: Any = None,
    *,
    parameters: Iterable[str] | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Any:
    """Decorates a function or method, so that the tensors among its arguments arrive contiguous.

    Tensors that are contiguous already, and all other arguments, arrive as the same objects. What
    the function writes to a copy with PyTorch's operators, or changes in a container that holds a
    copy, is carried back to the caller's objects when it returns.

    Args:
        fn: The function. Leave it out to get a decorator with options.
        parameters: The names of the parameters to apply to. None is all of them.
        memory_format: `torch.channels_last` and `torch.channels_last_3d` apply to tensors of their
            rank, and the others are made row-major. `torch.preserve_format` accepts all three.

    Raises:
        TypeError: `fn` is no function, or `memory_format` no memory format.
        ValueError: `fn` has no parameter of one of those names.

    Example:
        @enforce_contiguity
        def flat(x):
            return x.view(-1)

        flat(torch.rand(3, 4).t())
    """
    if not isinstance(memory_format, torch.memory_format):
        raise TypeError(f"memory_format must be a torch.memory_format, got {memory_format!r}")
    chosen = {parameters} if isinstance(parameters, str) else parameters
    decorate = functools.partial(_decorate, None if chosen is None else set(chosen), memory_format)
    return decorate if fn is None else decorate(fn)


class _Choice:
    """Which arguments of a call belong to the chosen parameters."""

    def __init__(self, fn: Callable[..., Any], chosen: set[str] | None) -> None:
        try:
            declared = list(signature_of(fn).parameters.values())
        except ValueError:  # Some built-in functions have no signature.
            declared = [
                Parameter("args", Parameter.VAR_POSITIONAL),
                Parameter("kwargs", Parameter.VAR_KEYWORD),
            ]
        names = {parameter.name for parameter in declared}
        if chosen is not None and (unknown := chosen - names):
            raise ValueError(f"{fn!r} has no parameter {min(unknown)!r}; it has {sorted(names)}")
        skipped = set() if chosen is None else names - chosen

        def named(*kinds: object) -> list[str]:
            return [parameter.name for parameter in declared if parameter.kind in kinds]

        self.positional = named(Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        self.rest = next(iter(named(Parameter.VAR_POSITIONAL)), "args")
        self.skipped_positions = [name in skipped for name in self.positional]
        self.skips_other_positions = self.rest in skipped
        keywords = named(Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        self.skipped_keywords = {name: name in skipped for name in keywords}
        self.skips_other_keywords = any(name in skipped for name in named(Parameter.VAR_KEYWORD))

    def apply(
        self, fix: Callable[[Any, str], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        fixed = []
        for position, value in enumerate(args):
            if position < len(self.positional):
                skip, name = self.skipped_positions[position], self.positional[position]
            else:
                skip = self.skips_other_positions
                name = f"{self.rest}[{position - len(self.positional)}]"
            fixed.append(value if skip else fix(value, name))
        return fixed, {
            name: value
            if self.skipped_keywords.get(name, self.skips_other_keywords)
            else fix(value, name)
            for name, value in kwargs.items()
        }


def _decorate(chosen: set[str] | None, memory_format: torch.memory_format, fn: F) -> F:
    if isinstance(fn, (staticmethod, classmethod)):
        return cast(F, type(fn)(_decorate(chosen, memory_format, fn.__func__)))
    if not callable(fn) or isinstance(fn, (type, torch.nn.Module)):
        raise TypeError(f"enforce_contiguity takes a function or method, such as forward: {fn!r}")
    choice = _Choice(fn, chosen)
    title = getattr(fn, "__qualname__", repr(fn))
    passes = _C.ContiguityCheck(
        memory_format,
        choice.skipped_positions,
        choice.skips_other_positions,
        choice.skipped_keywords,
        choice.skips_other_keywords,
        opaque_types,
    ).passes

    def fix_traced(value: Any, _name: str) -> Any:
        return fix_while_compiling(value, memory_format)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            positional, keywords = choice.apply(fix_traced, args, kwargs)
            return fn(*positional, **keywords)
        if passes(args, kwargs):
            return fn(*args, **kwargs)
        fixer = Fixer(title, memory_format)
        positional, keywords = choice.apply(fixer.fix, args, kwargs)
        try:
            result = fn(*positional, **keywords)
        finally:
            fixer.changes.carry_back()
        return fixer.changes.as_written(result, args)

    # torch.compile limits recompilations per code object, so each wrapper gets its own.
    wrapper.__code__ = wrapper.__code__.replace(co_name=getattr(fn, "__name__", "wrapper"))
    return cast(F, functools.wraps(fn)(wrapper))
