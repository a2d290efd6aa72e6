"""Drawn trees, dtypes, strides and options, against per-leaf `.to()`."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_arrives, assert_same, by_to, send, worker_loader

from mtc_loader import Prefetcher

DTYPES = [torch.uint8, torch.bfloat16, torch.float16, torch.int32, torch.float64, torch.complex128]


@st.composite
def tensors(draw, home="cpu"):
    shape = draw(st.lists(st.integers(0, 5), max_size=5))
    if len(shape) in (1, 2, 3) and draw(st.integers(0, 7)) == 0:
        shape[draw(st.integers(0, len(shape) - 1))] = draw(st.integers(10_000, 70_000))
    dtype = draw(st.sampled_from(DTYPES))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    count = int(np.prod(shape)) * dtype.itemsize
    noise = torch.randint(256, (count + 16,), dtype=torch.uint8, generator=generator)
    tensor = noise.to(home).view(dtype)[1:][: count // dtype.itemsize].view(shape)
    tensor = tensor[
        tuple(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in shape)
    ]
    if draw(st.integers(0, 5)) == 0:
        tensor = tensor.expand(2, *tensor.shape)
    return tensor.permute(draw(st.permutations(range(tensor.dim()))))


def trees(leaves):
    def containers(children):
        lists = st.lists(children, max_size=5)
        return lists | lists.map(tuple) | st.dictionaries(st.text(max_size=2), children, max_size=5)

    return st.recursive(leaves | st.none() | st.integers(), containers, max_leaves=20)


arrays = tensors().filter(lambda t: t.dtype != torch.bfloat16).map(lambda t: t.numpy())
options = st.fixed_dictionaries(
    {},
    optional={
        "use_pinned_staging": st.booleans(),
        "pack_cpu_tensors": st.booleans(),
        "min_packed_alignment_bytes": st.integers(1, 70_000),
        "max_packed_chunk_bytes": st.integers(1, 3_000_000),
        "independent_outputs": st.booleans(),
    },
)
ways = st.sampled_from(["start_copy", "prefetcher"])


@settings(max_examples=300)
@given(batch=trees(tensors() | arrays), options=options, route=ways)
def test_host_batches(device, batch, options, route):
    assert_arrives(batch, device, route, **options)


@settings(max_examples=100)
@given(batch=st.lists(tensors(), max_size=8), options=options)
def test_contiguous_outputs(device, batch, options):
    results = send(batch, device, "prefetcher", contiguous=True, **options)
    assert all(result.is_contiguous() for result in results)
    row_major = torch.contiguous_format
    assert_same(
        [result.clone(memory_format=row_major) for result in results],
        [tensor.to(device).clone(memory_format=row_major) for tensor in batch],
    )


@settings(max_examples=20)
@given(batches=st.lists(trees(tensors()), min_size=5, max_size=10), options=options)
def test_batches_from_workers(device, batches, options):
    results = list(Prefetcher(worker_loader(batches), device, **options))
    assert_same(results, by_to(batches, device, copy=True))


@pytest.mark.gpu
@settings(max_examples=200)
@given(
    batch=trees(tensors() | tensors("cuda")),
    options=options,
    route=ways,
    target=st.sampled_from(["cpu", "cuda:0"]),
)
def test_batches_on_the_gpu(batch, options, route, target):
    assert_arrives(batch, target, route, **options)
