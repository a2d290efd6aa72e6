"""The examples and the commands run."""

import gc
import itertools
import json
import multiprocessing
import os
import re
import time

import pytest
import torch
from support import MIB, ROOT, run_python, stall, torchrun, worker_loader

from mtc_loader import Prefetcher
from mtc_loader.bench import trainers, whole_jobs
from mtc_loader.bench.timing import Bench

EXAMPLES = ROOT / "examples"


def test_the_detector_learns_the_same_with_and_without_the_prefetcher():
    output = run_python(EXAMPLES / "train_detector.py", "--steps", 40).stdout
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    assert last < first / 3
    assert "identical" in output


def test_the_image_folder_example_learns_its_shapes():
    output = run_python(EXAMPLES / "image_folder.py").stdout
    assert float(re.findall(r"accuracy (\S+)", output)[-1]) > 0.8


@pytest.mark.parametrize(
    ("example", "output"),
    [
        ("loss_time_metadata", "step 30"),
        ("lightning_detector", "final loss"),
        ("transformers_trainer", "learnt to count: True"),
        ("accelerate_detector", "final loss"),
        ("fabric_detector", "final loss"),
        ("torchdata_nodes", "resumed exactly: True"),
        ("load_checkpoint", "weights equal: True"),
        ("save_in_background", "its step's state: True"),
        ("padded_text", "step 30"),
        ("uint8_images", "step 30"),
        ("cuda_graph", "learnt to add: True"),
        ("find_copies", "SplitHeads.forward"),
    ],
)
def test_an_example_runs(example, output):
    assert output in run_python(EXAMPLES / f"{example}.py").stdout


def test_the_torchrun_example_runs():
    ranks = min(2, torch.cuda.device_count() or 2)
    assert torchrun(ranks, EXAMPLES / "torchrun_detector.py").stdout.count("epoch 1") == ranks


def test_info_describes_the_build():
    output = run_python("-m", "mtc_loader", "info").stdout
    assert all(word in output for word in (torch.__version__, "CUDA", "oneTBB", "threads", "cpu"))


def test_the_benchmark_writes_its_table_json_and_chart(tmp_path):
    files = ["--json", tmp_path / "out.json", "--chart", tmp_path / "out.png"]
    done = run_python("-m", "mtc_loader.bench", "--workload", "tokens", "--rounds", 1, *files)
    calls, loops = json.loads(files[1].read_text())["tables"]
    assert {"mtc_loader", ".to()"} <= set(calls["rows"]["tokens"]) == set(loops["rows"]["tokens"])
    assert "vs. fastest" in done.stdout
    assert files[3].read_bytes().startswith(b"\x89PNG")


def own_loader():
    return torch.utils.data.DataLoader(torch.ones(40, 3), 2)


def test_the_benchmark_times_the_users_loader():
    done = run_python("-m", "mtc_loader.bench", "--loader", "test_examples:own_loader")
    assert "20 batches" in done.stdout
    assert "bottleneck" in done.stdout


def own_step(batch):
    assert batch.is_cuda == torch.cuda.is_available()
    time.sleep(0.002)


def test_the_benchmark_times_the_users_step_beside_its_ceiling(tmp_path):
    names = ["--loader", "test_examples:own_loader", "--step", "test_examples:own_step"]
    run_python("-m", "mtc_loader.bench", *names, "--json", tmp_path / "out.json")
    row = json.loads((tmp_path / "out.json").read_text())["tables"][0]["rows"]["steady"]
    assert list(row) == ["mtc_loader", "non_blocking", "already on the GPU"]
    assert min(row.values()) >= 2


@pytest.mark.parametrize("phase", range(3))
def test_a_short_turn_counts_every_round_of_pulls(monkeypatch, phase):
    clock = [0.0]

    def batches():
        for index in itertools.count(phase):
            clock[0] += 3 * (index % 3 == 0)
            yield index

    monkeypatch.setattr(whole_jobs, "perf_counter", lambda: clock[0])
    bench = Bench(torch.device("cpu"), 1, [])
    assert whole_jobs._turn(bench, batches(), lambda _: None) == 1000


def test_the_benchmarks_rivals_through_workers_give_the_right_batch():
    suites = ["--suite", "workers", "records", "--workload", "tokens", "--rounds", 1]
    output = run_python("-m", "mtc_loader.bench", *suites).stdout
    assert all(name in output for name in ("one buffer", "sending nothing", "named tuples"))


@pytest.mark.gpu
@pytest.mark.skipif(
    any(name.startswith("NV_SANITIZER_") for name in os.environ),
    reason="the profiler cannot trace a GPU that compute-sanitizer is attached to",
)
@pytest.mark.parametrize("from_workers", [False, True])
def test_a_trace_shows_uploads_overlapping_kernels(tmp_path, from_workers):
    source = [torch.rand(8 * MIB)] * 8
    loader = worker_loader(source, 4, persistent_workers=True)
    prefetcher = Prefetcher(loader, "cuda") if from_workers else Prefetcher(source, "cuda", depth=2)
    list(prefetcher)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for batch in prefetcher:
            stall(milliseconds=100)  # The workers get ahead, even on a busy machine.
            batch.sum().item()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "kernel"]
    uploads = [event for event in events if "HtoD" in event.get("name", "")]
    assert any(
        -upload["dur"] < upload["ts"] - kernel["ts"] < kernel["dur"]
        for kernel in kernels
        for upload in uploads
    )


def test_the_benchmark_lets_a_trainers_abandoned_workers_end_by_themselves(monkeypatch):
    gc.collect()
    others, killed = set(multiprocessing.active_children()), []
    cycle = [iter(worker_loader([0] * 9))]
    cycle.append(cycle)
    (worker,) = set(multiprocessing.active_children()) - others
    monkeypatch.setattr(worker, "terminate", lambda: killed.append(worker) or worker.kill())
    del cycle
    trainers.end_abandoned_workers()
    assert not killed
    assert not worker.is_alive()
