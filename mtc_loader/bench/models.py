"""From a folder of `save_pretrained` to a model that is ready on the GPU."""

import tempfile
from collections.abc import Iterator
from typing import Any

import torch

from .. import load_into
from . import rivals
from .table import OURS, Table
from .timing import Bench

_LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 15,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}


def loads(bench: Bench) -> Iterator[Table]:
    if (transformers := rivals.optional("transformers")) is None:
        return
    transformers.logging.disable_progress_bar()
    factory, device = transformers.AutoModelForCausalLM, bench.device

    def ours(folder: str) -> Any:
        with torch.device("meta"):
            model = factory.from_config(transformers.AutoConfig.from_pretrained(folder))
        load_into(model, folder, device=device)
        return model.eval()

    def theirs(folder: str) -> Any:
        return factory.from_pretrained(folder, device_map=device)

    with tempfile.TemporaryDirectory() as folder:
        with device:
            saved = factory.from_config(transformers.LlamaConfig(**_LLAMA), dtype=torch.bfloat16)
        saved.save_pretrained(folder)
        size = sum(weight.nbytes for weight in saved.parameters())
        rivals.require_equal(_tensors_of(ours(folder)), _tensors_of(theirs(folder)), device)
        times = bench.race({OURS: ours, "from_pretrained": theirs}, [folder], calls=2)
    yield Table("A model from its cached folder", "ms", {f"Llama, {size / 1e9:.1f} GB": times})


def _tensors_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return model.state_dict() | dict(model.named_buffers())
