"""The oracle, and the tools that many tests share."""

import collections.abc
import contextlib
import functools
import importlib
import os
import socket
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from mtc_loader import Prefetcher, start_copy

ROOT = Path(__file__).parents[1]
KIB = 1024
MIB = 1024 * KIB


@functools.cache
def _import_error(name):
    try:
        importlib.import_module(name)
    except (AttributeError, ImportError) as error:
        return str(error)
    return None


def library(name):
    """Skips the test where the library is missing, or was not made for the installed torch."""
    # A package that fails to import can leave some of its modules behind.
    if error := _import_error(name.partition(".")[0]) or _import_error(name):
        pytest.skip(f"{name} cannot be imported: {error}")
    return sys.modules[name]


class Frames(collections.abc.Sequence):
    """A sequence that is neither a list nor a tuple."""

    def __init__(self, items):
        self.items = list(items)

    def __getitem__(self, index):
        return self.items[index]

    def __len__(self):
        return len(self.items)


def as_is(batch):
    return batch


def numbered(count):
    return [torch.tensor([index]) for index in range(count)]


def numbers(batches):
    return [batch.item() for batch in batches]


def worker_loader(batches, workers=1, **options):
    return DataLoader(batches, batch_size=None, num_workers=workers, collate_fn=as_is, **options)


def reading_ahead(source, device, **options):
    """A prefetcher that has been asked to read ahead."""
    return Prefetcher(source, device, **{"depth": 2} | options)


def send_counting(batch, device, way="prefetcher", **options):
    """The batch after its way through a prefetcher, and the prefetcher's stats."""
    source = worker_loader([batch]) if way == "worker" else [batch]
    with Prefetcher(source, device, **options) as prefetcher:
        (result,) = prefetcher
        return result, prefetcher.stats()


def send(batch, device, way, **options):
    if way == "start_copy":
        return start_copy(batch, device, **options).get()
    return send_counting(batch, device, way, **options)[0]


def raw_bytes(tensor):
    plain = tensor.detach().cpu().resolve_conj().resolve_neg()
    return plain.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)


def facts_of(tensor):
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    orders = [tensor.is_contiguous(memory_format=order) for order in formats]
    shape = (tensor.shape, tensor.stride(), tensor.numel(), orders)
    return tensor.device, tensor.dtype, tensor.requires_grad, shape


def assert_same(got, expected):
    """Equal in structure, types, devices, strides and every bit."""
    assert type(got) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert facts_of(got) == facts_of(expected)
        assert torch.equal(raw_bytes(got), raw_bytes(expected))
    elif isinstance(expected, np.ndarray):
        assert got.dtype == expected.dtype
        np.testing.assert_array_equal(got, expected)
    elif isinstance(expected, dict):
        assert list(got) == list(expected)
        assert_same(list(got.values()), list(expected.values()))
    elif isinstance(expected, (list, tuple)):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    else:
        assert got == expected


def by_to(batch, device, copy=False):
    """The oracle: `.to()` on every leaf."""
    if isinstance(batch, np.ndarray):
        return torch.from_numpy(batch).to(device, copy=True)
    if isinstance(batch, torch.Tensor):
        return batch.to(device, copy=copy)
    if type(batch) is dict:
        return {key: by_to(value, device, copy) for key, value in batch.items()}
    if type(batch) in (list, tuple):
        return type(batch)(by_to(item, device, copy) for item in batch)
    return batch


def assert_arrives(batch, device, way, **options):
    assert_same(send(batch, device, way, **options), by_to(batch, device, way != "start_copy"))


def storage_of(tensor):
    return tensor.untyped_storage().data_ptr()


def stall(stream=None, milliseconds=300):
    """Keeps a stream busy, and returns an event for the end of that."""
    stream = stream or torch.cuda.current_stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(milliseconds * 2_000_000)
    return stream.record_event()


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "mtc_loader reader"]


def await_reader(batches):
    """Returns once the thread behind this iterator has read as far ahead as it may."""
    eventually(lambda: not batches.queue.may_pull())


def native_thread_names():
    names = []
    for task in Path("/proc/self/task").iterdir():
        # A thread can end after it is listed, even one that Python has joined.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            names.append(task.joinpath("comm").read_text().strip())
    return names


def run_python(*arguments, timeout=200, **environment):
    """Runs to a clean end, and returns the process."""
    folders = {path.parent for path in (ROOT / "tests").rglob("*.py")}
    paths = [*map(str, sorted(folders)), str(ROOT), os.environ.get("PYTHONPATH", "")]
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))} | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def run_script(body, device="cpu", **options):
    """Runs the body in a fresh process, where a hang or an abort cannot harm the suite."""
    head = "import gc, itertools, os, signal, sys, threading, time, torch, warnings\n"
    head += "warnings.filterwarnings('ignore', 'This (DataLoader|process)')\n"
    head += "from mtc_loader import *\nfrom support import *\n"
    return run_python("-c", f"{head}device = '{device}'\n{textwrap.dedent(body)}", **options)


def torchrun(ranks, *arguments, **environment):
    """Runs the ranks on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return run_python("-m", "torch.distributed.run", *launch, *arguments, **loopback, **environment)
