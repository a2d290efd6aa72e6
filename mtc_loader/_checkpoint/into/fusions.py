"""Weights that Transformers makes from several of a file's tensors, such as all experts."""

import contextlib
import copy
from typing import Any

import torch

from ..._devices import CPU
from .sharded import is_sharded, parts_of
from .values import CopyQueue, Saved, Unread, read_together


class Fusion:
    """One of the library's conversions, such as that of all experts into one weight."""

    def __init__(self, model: Any, converter: Any, name: str) -> None:
        self._model, self._converter, self._name = model, converter, name
        self._results: dict[str, torch.Tensor] = {}
        #: The key, the pattern that it has matched, and the value of each source.
        self.sources: list[tuple[str, str, Saved]] = []

    def shapes(self) -> dict[str, torch.Size]:
        blanks = [torch.empty_like(value.tensor, device="meta") for _, _, value in self.sources]
        try:
            results = self._run(blanks)
        except Exception:  # It reads values, or it fails in the same way with real tensors.
            results = self._run(self._read(CPU, None))
        return {name: tensor.shape for name, tensor in results.items()}

    def take(self, name: str, device: torch.device, dtype: torch.dtype | None) -> torch.Tensor:
        """Each result is kept only until it is taken."""
        if name not in self._results:
            self._results = self._run(self._read(device, dtype))
        return self._results.pop(name).to(device)

    def for_rows(self, name: str, shape: torch.Size, rows: slice) -> "Fusion | None":
        """The same conversion with only the sources of these rows, if each row has its own.

        A run over tensors of one value, which is the source's number, shows where each one goes.
        """
        numbers = [
            torch.full([1] * len(value.shape), float(number), dtype=torch.float64, device=CPU)
            for number, (_, _, value) in enumerate(self.sources)
        ]
        with contextlib.suppress(Exception):  # The conversion needs the true sizes.
            (placed,) = self._run(numbers).values()
            if len(placed) == shape[0] and placed.numel() == len(numbers):
                part = Fusion(self._model, self._converter, self._name)
                part.sources = [self.sources[int(x)] for x in placed[rows].unique()]
                if part.shapes() == {name: (len(placed[rows]), *shape[1:])}:
                    return part
        return None

    def _read(self, device: torch.device, dtype: torch.dtype | None) -> list[torch.Tensor]:
        return read_together([value for _, _, value in self.sources], device, dtype)

    def _run(self, tensors: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self._converter)
        for (key, pattern, _), tensor in zip(self.sources, tensors, strict=True):
            converter.add_tensor(self._name, key, pattern, lambda tensor=tensor: tensor)
        try:
            results = converter.convert(self._name, model=self._model, config=self._model.config)
        except (RuntimeError, KeyError, ValueError) as error:
            raise RuntimeError(
                f'The file\'s tensors do not make "{self._name}": {error}'
            ) from error
        return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}


class Fused(Unread):
    def __init__(self, fusion: Fusion, name: str, shape: torch.Size) -> None:
        super().__init__(shape)
        self.fusion, self.name = fusion, name

    def read(self, device: torch.device = CPU, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.fusion.take(self.name, device, dtype)

    def write_to(self, target: torch.Tensor, queue: CopyQueue) -> None:
        parts = list(parts_of(target))
        if not parts:
            return
        fusion = None
        if is_sharded(target) and len(parts) == 1:
            fusion = self.fusion.for_rows(self.name, self.shape, parts[0][1][0])
        if fusion is not None:
            parts = [(part, (slice(None), *index[1:])) for part, index in parts]
        value = (fusion or self.fusion).take(self.name, target.device, target.dtype)
        for part, index in parts:
            queue.add(part, value[index], None)
