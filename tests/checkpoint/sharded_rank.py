"""One rank of test_sharded.py. Its arguments are a folder and the kind of device."""

import itertools
import sys
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel

from mtc_loader import load_into, save

FOLDER, KIND = Path(sys.argv[1]), sys.argv[2]


def written(state, name):
    if dist.get_rank() == 0:
        save(state, FOLDER / name).get()
    dist.barrier()
    return FOLDER / name


def load_alone(target, path, **options):
    """The ranks take turns, so a collective would hang."""
    for turn in range(dist.get_world_size()):
        if turn == dist.get_rank():
            assert load_into(target, path, **options) == ([], [])
        dist.barrier()


def assert_whole(state, expected):
    for key, value in state.items():
        whole = value.full_tensor() if isinstance(value, DTensor) else value
        assert torch.equal(whole.cpu(), expected[key].to(whole.dtype)), key


def layers(seed, width=10, rows=7):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(width, 2 * width),
        nn.Linear(2 * width, width),
        nn.Linear(width, rows),
        nn.Linear(rows, 1),
    )


def every_placement(mesh):
    torch.manual_seed(0)
    choices = itertools.product([Shard(0), Shard(1), Shard(2), Replicate()], repeat=mesh.ndim)
    cases = dict(enumerate(itertools.product(choices, [(7, 5, 9), (1, 8, 2)])))
    saved = {str(k): torch.rand(shape) for k, (_, shape) in cases.items()}
    for name, dtype in (("all.safetensors", torch.float32), ("all.pt", torch.bfloat16)):
        target = {
            str(k): distribute_tensor(torch.zeros(shape, dtype=dtype), mesh, places)
            for k, (places, shape) in cases.items()
        }
        load_alone(target, written(saved, name))
        assert_whole(target, saved)


def fully_sharded(mesh, is_meta):
    path = written(expected := layers(0).state_dict(), "layers.pt")
    with torch.device("meta" if is_meta else KIND):
        model = layers(1)
    if mesh.ndim == 2:
        plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh["columns"], plan)
    for module in (*model[:3], model):
        fully_shard(module, mesh=mesh["rows"])
    inputs = torch.ones(2, 10, device=KIND)
    if not is_meta:
        model(inputs)  # This leaves the root's parameters whole.
    load_alone(model, path, device=KIND)
    assert_whole(model.state_dict(), expected)
    torch.testing.assert_close(model(inputs).cpu(), layers(0)(inputs.cpu()))


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def reads_only_its_rows(mesh):
    path = written(expected := layers(0, 1024, 1001).state_dict(), "large.safetensors")
    model = fully_shard(layers(1, 1024, 1001).to(KIND), mesh=mesh)
    with mock.patch.object(torch.Tensor, "__deepcopy__", None):
        before = bytes_read()
        load_into(model, path)
    share = (bytes_read() - before) / path.stat().st_size * mesh.size()
    assert 0.9 < share < 1.1, share
    assert_whole(model.state_dict(), expected)


def a_mixture_of_experts(mesh):
    sizes = {"vocab_size": 63, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=8, num_local_experts=3)
    torch.manual_seed(0)
    saved = transformers.MixtralForCausalLM(config)
    saved.save_pretrained(FOLDER / "mixture")
    dist.barrier()
    with torch.device("meta"):
        model = fully_shard(transformers.MixtralForCausalLM(config), mesh=mesh)
    load_alone(model, FOLDER / "mixture", device=KIND)
    assert_whole(model.state_dict(), saved.state_dict())
    assert_whole(dict(model.named_buffers()), dict(saved.named_buffers()))


def reads_only_its_experts(mesh):
    sizes = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 8192, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=8, num_local_experts=4)
    torch.manual_seed(0)
    (saved := transformers.MixtralForCausalLM(config)).save_pretrained(FOLDER / "experts")
    dist.barrier()
    model = fully_shard(transformers.MixtralForCausalLM(config).to(KIND), mesh=mesh)
    before = bytes_read()
    load_into(model, path := FOLDER / "experts" / "model.safetensors")
    share = (bytes_read() - before) / path.stat().st_size * mesh.size()
    assert 0.9 < share < 1.1, share
    assert_whole(model.state_dict(), saved.state_dict())


def an_adapter_and_a_broken_tie(mesh):
    def llama(is_tied):
        torch.manual_seed(0)
        sizes = {
            "vocab_size": 63,
            "hidden_size": 64,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
        }
        config = transformers.LlamaConfig(**sizes, tie_word_embeddings=is_tied)
        return transformers.LlamaForCausalLM(config)

    def adapted(is_random):
        config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=not is_random)
        return peft.get_peft_model(llama(is_tied=False), config)

    path = written(peft.get_peft_model_state_dict(saved := adapted(True)), "adapter.pt")
    model = fully_shard(adapted(False).to(KIND), mesh=mesh)
    assert load_into(model, path) == ([], [])
    assert_whole(model.state_dict(), saved.state_dict())
    path = written(llama(is_tied=False).state_dict(), "untied.pt")
    with pytest.raises(RuntimeError, match="tie_word_embeddings=False"):
        load_into(fully_shard(llama(is_tied=True).to(KIND), mesh=mesh), path)


def refusals_and_ddp(mesh):
    path = written(expected := layers(0).state_dict(), "layers.pt")
    model = nn.parallel.DistributedDataParallel(layers(1).to(KIND))
    load_alone(model, path)
    assert_whole(model.module.state_dict(), expected)
    partial = DTensor.from_local(torch.zeros(1, device=KIND), mesh, [Partial()])
    with pytest.raises(RuntimeError, match="partial DTensor"):
        load_into({"3.bias": partial}, path, strict=False)
    for name in ("x.pt", "x.safetensors"):
        with pytest.raises(TypeError, match=r"dcp\.save"):
            save({"x": partial}, FOLDER / name)


dist.init_process_group("gloo" if KIND == "cpu" else "nccl")
ranks = dist.get_world_size()
line = init_device_mesh(KIND, (ranks,), mesh_dim_names=("rows",))
grid = init_device_mesh(
    KIND, (max(ranks // 2, 1), min(ranks, 2)), mesh_dim_names=("rows", "columns")
)
for each in (line, grid):
    every_placement(each)
    fully_sharded(each, is_meta=False)
    fully_sharded(each, is_meta=True)
reads_only_its_rows(line)
a_mixture_of_experts(line)
reads_only_its_experts(line)
an_adapter_and_a_broken_tie(line)
refusals_and_ddp(line)
print("rank agrees")
dist.destroy_process_group()
