"""What a release has shown in its manual still works, and what it has pickled still opens."""

import base64
import inspect
import io
import itertools
import json
import pickle
import pickletools
import re
from pathlib import Path

import pytest
import torch
from support import run_python
from torch.utils.data import DataLoader

import mtc_loader
from mtc_loader import Prefetcher, PrefetchStats, packed_collate

COPY_OPTIONS = (
    "use_pinned_staging=True, pack_cpu_tensors=True, min_packed_alignment_bytes=16, "
    "max_packed_chunk_bytes=33554432, independent_outputs=True, contiguous=False, exclude=()"
)
PREFETCH_OPTIONS = f"depth=None, background=None, pack_in_workers=True, {COPY_OPTIONS}"
SIGNATURES = {
    "AsyncCopyHandle.get": "self",
    "AsyncCopyHandle.ready": "self",
    "Prefetcher": f"source, device=None, *, {PREFETCH_OPTIONS}, convert_numpy=True",
    "Prefetcher.close": "self",
    "Prefetcher.stats": "self",
    "contiguity_report": "*, reset=False",
    "enforce_contiguity": "fn=None, *, parameters=None, memory_format=torch.contiguous_format",
    "lightning.PrefetchCallback": f"*, {PREFETCH_OPTIONS}, convert_numpy=False",
    "load": "f, device=None, *, weights_only=True",
    "packed_collate": "collate_fn=None",
    "register_container": "cls, flatten, unflatten",
    "start_copy": (
        f"data, device=None, *, {COPY_OPTIONS}, convert_numpy=True, use_background_thread=True"
    ),
}
COMMANDS = {
    "mtc_loader": "info soak",
    "mtc_loader soak": "--batches --device --workers --seed",
    "mtc_loader.bench": (
        "--suite --workload --device --rounds --json --chart --loader --batches all upload "
        "download structures options latency scaling resources contiguity checkpoint workers "
        "training"
    ),
}
# Each release has made its own, with pickle protocols 2 and 5, and with torch.save.
PICKLES = json.loads(Path(__file__).with_name("released_pickles.json").read_text())
STATS = PrefetchStats(
    batches=1,
    worker_batches=2,
    bytes=3,
    packed_tensors=4,
    large_tensors=5,
    own_to_leaves=6,
    staging_bytes=7,
    slot_bytes=8,
    pinned_slot_bytes=9,
    source_seconds=0.5,
    staging_seconds=1.5,
    wait_seconds=2.5,
    consumer_seconds=3.5,
)


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_released_call_means_the_same(name):
    if name.startswith("lightning"):
        pytest.importorskip("mtc_loader.lightning")
    else:
        assert name.partition(".")[0] in mtc_loader.__all__
    released = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    now = inspect.signature(eval(f"mtc_loader.{name}")).parameters
    for position, (key, parameter) in enumerate(released.items()):
        assert (now[key].kind, now[key].default) == (parameter.kind, parameter.default)
        assert parameter.kind is parameter.KEYWORD_ONLY or list(now)[position] == key
    assert all(now[key].default is not now[key].empty for key in now.keys() - released.keys())


def test_every_option_is_in_its_functions_docstring():
    for function in (mtc_loader.start_copy, Prefetcher.__init__):
        names = inspect.signature(function).parameters.keys() - {"self"}
        assert all(f"    {name}: " in function.__doc__ for name in names)


def test_the_environment_variables_are_read():
    settings = {"MTC_LOADER_THREADS": "3", "MTC_LOADER_STAGING_MIB": "48"}
    report = run_python("-m", "mtc_loader", "info", **settings).stdout
    assert re.search(r"threads: +3\nstaging cap: +48 MiB", report)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_commands_keep_their_flags(command):
    words = re.findall(r"[\w-]+", run_python("-m", *command.split(), "--help").stdout)
    assert set(COMMANDS[command].split()) <= set(words)


def unpickled(release, name, protocol="5"):
    return pickle.loads(base64.b64decode(PICKLES[release][name][protocol]))


@pytest.fixture(params=itertools.product(PICKLES, "25"), ids="-".join)
def released(request):
    release, protocol = request.param
    return lambda name: unpickled(release, name, protocol)


def test_released_statistics_and_reports_open(released):
    assert released("stats") == STATS
    assert "1 batches" in str(released("stats"))
    assert released("report") == {"f": (1, 24)}


@pytest.mark.parametrize("release", PICKLES)
def test_released_statistics_open_from_a_checkpoint(release):
    checkpoint = io.BytesIO(base64.b64decode(PICKLES[release]["checkpoint"]))
    with torch.serialization.safe_globals([PrefetchStats]):
        assert torch.load(checkpoint, weights_only=True) == {"stats": STATS}


@pytest.mark.parametrize("name", ["default_collate", "stack_collate"])
def test_a_released_packed_collate_opens_and_packs(released, name):
    for collate in (released(name), pickle.loads(pickle.dumps(released(name)))):
        (batch,) = DataLoader([torch.ones(1)] * 2, 2, num_workers=1, collate_fn=collate)
        assert (batch.tolist(), batch.is_shared()) == ([[1], [1]], False)


def test_a_released_prefetcher_opens_with_its_options(released):
    prefetcher = released("prefetcher")
    same = Prefetcher([1, 2, 3], "cpu", depth=5, background=False, exclude=["a"], contiguous=True)
    assert prefetcher.__getstate__() == same.__getstate__()
    assert list(prefetcher) == [1, 2, 3]


def test_a_released_callback_opens_with_its_options(released):
    cls = pytest.importorskip("mtc_loader.lightning").PrefetchCallback
    assert vars(released("callback")) == vars(cls(depth=7, exclude="b"))


def test_a_depth_of_two_was_the_default_and_is_a_request_only_in_a_new_pickle():
    old = unpickled("de1263f", "default_prefetcher")
    new = pickle.loads(pickle.dumps(Prefetcher([1, 2, 3], "cpu", depth=2)))
    assert list(old) == list(new) == [1, 2, 3]
    assert ["ahead" in each.stats().read_plan for each in (old, new)] == [False, True]
    cls = pytest.importorskip("mtc_loader.lightning").PrefetchCallback
    assert vars(unpickled("de1263f", "default_callback")) == vars(cls())


def test_a_released_node_opens():
    nodes = pytest.importorskip("torchdata.nodes")
    assert list(nodes.Loader(unpickled("de1263f", "node"))) == [1, 2, 3]


def test_released_casts_and_pads_open():
    (batch,) = unpickled("de1263f", "casting_prefetcher")
    assert batch["a"].dtype == torch.int8
    from_pad = mtc_loader.start_copy(unpickled("de1263f", "pad"), "cpu").get()
    for padded in (from_pad, unpickled("de1263f", "padded")):
        assert (padded.values.tolist(), padded.lengths.tolist()) == ([[5, 6], [-1, 8]], [2, 1])


def test_new_pickles_name_no_private_module():
    pickled = pickle.dumps([STATS, packed_collate(), Prefetcher([1], "cpu")], protocol=2)
    names = {name for code, name, _ in pickletools.genops(pickled) if code.name == "GLOBAL"}
    ours = {name for name in names if name.startswith("mtc_loader")}
    assert ours == {f"mtc_loader {x}" for x in ("PrefetchStats", "packed_collate", "Prefetcher")}
