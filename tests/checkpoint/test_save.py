"""`save` writes the state as of the call, and never damages an older file."""

import errno
import os
import signal
import subprocess
import sys
import threading
import zipfile

import pytest
import torch
from support import MIB, assert_same, by_to, library, run_script, stall

from mtc_loader import load, save


@pytest.fixture(params=["run.pt", "run.safetensors"])
def path(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture
def gate(monkeypatch):
    """No save gets past flushing its file until this is set."""
    event, fsync = threading.Event(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: event.wait() and fsync(descriptor))
    yield event
    event.set()


def test_a_training_state_is_that_of_the_call(device, tmp_path, gate):
    model = torch.nn.Linear(300, 900, device=device)
    optimizer, history = torch.optim.Adam(model.parameters()), []

    def step():
        model(torch.ones(300, device=device)).sum().backward()
        optimizer.step()
        history.append(len(history))

    step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "history": history}
    torch.save(state, tmp_path / "plain.pt")
    earlier = save({}, tmp_path / "earlier.pt")
    if device.type == "cuda":
        stall()
    handle = save(state, tmp_path / "ours.pt")
    step()
    assert (earlier.ready(), handle.ready(), (tmp_path / "ours.pt").exists()) == (False,) * 3
    gate.set()
    assert (handle.get(), handle.ready()) == (None, True)
    assert_same(torch.load(tmp_path / "ours.pt"), torch.load(tmp_path / "plain.pt", "cpu"))
    assert sorted(x.name for x in tmp_path.iterdir()) == ["earlier.pt", "ours.pt", "plain.pt"]


@pytest.mark.filterwarnings("ignore")
def test_any_object_comes_back_as_from_torch_save(device, tmp_path):
    base = torch.rand(6, 4, device=device)
    noted = torch.ones(2, device=device)
    noted.note = "kept"
    plain = [base, base, base.t()[1:], base[:0], noted, base.clone().requires_grad_()]
    plain += [torch.rand(3, dtype=torch.cfloat, device=device).conj(), base.to(torch.float8_e5m2)]
    others = [torch.nn.Linear(2, 2, device=device), base.to_sparse(), torch.ones(2, device="meta")]
    save([plain, others], tmp_path / "all.pt").get()
    got, (module, sparse, blank) = torch.load(tmp_path / "all.pt", weights_only=False)
    torch.save(plain, tmp_path / "plain.pt")
    assert_same(got, torch.load(tmp_path / "plain.pt", "cpu"))
    assert got[0] is got[1]
    assert (got[2].untyped_storage() is got[0].untyped_storage(), got[4].note) == (True, "kept")
    assert_same(dict(module.state_dict()), by_to(dict(others[0].state_dict()), "cpu"))
    assert (torch.equal(sparse.to_dense(), base.cpu()), blank.is_meta) == (True, True)


class Counting:
    """Its pickle holds one more than it does."""

    count = 0

    def __getstate__(self):
        return {"count": self.count + 1}


def test_an_object_is_pickled_once(tmp_path):
    save(Counting(), tmp_path / "x.pt").get()
    assert torch.load(tmp_path / "x.pt", weights_only=False).count == 1


def test_every_reader_takes_the_archive(device, tmp_path):
    dtypes = [torch.uint8, torch.bool, torch.bfloat16, torch.uint16, torch.complex64]
    state = {str(x): torch.ones(3 + 11 * k, device=device).to(x) for k, x in enumerate(dtypes)}
    state |= {f"large {k}": torch.rand(9 * MIB, device=device) for k in range(3)}
    save(state, path := tmp_path / "x.pt").get()
    mapped = torch.load(path, mmap=True)
    assert all(x.data_ptr() % 64 == 0 for x in mapped.values())
    for got in (mapped, torch.load(path), load(path, "cpu")):
        assert_same(got, by_to(state, "cpu"))
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


def test_the_copy_of_the_state_is_freed_without_the_collector(path):
    script = f"""
        import gc
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096
        state = {{"x": torch.ones(16 * MIB)}}
        gc.disable()
        before = resident()
        handles = [save(state, "{path}") for _ in range(4)]
        handles[-1].get()
        assert resident() - before < 48 * MIB
    """
    run_script(script)


def test_a_child_process_prints_an_unseen_error(tmp_path):
    script = f"""
        import multiprocessing, resource
        def child(kept=[]):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
            kept.append(save(bytes(5000), "{tmp_path}/x.pt"))
        (process := multiprocessing.get_context("fork").Process(target=child)).start()
        process.join()
    """
    assert run_script(script).stderr.count("was not saved") == 1


def test_safetensors_are_read_by_their_own_library(device, tmp_path):
    base = torch.rand(5, 3, device=device)
    state = {"odd": base[0].byte(), "é": base.t(), "tied": base, "again": base, "none": base[:0]}
    state |= {
        "scalar": base[0, 0].bfloat16(),
        "wide": torch.nn.Parameter(base.double()),
        "flag": base > 0.5,
    }
    expected = {
        key: x.detach().cpu().clone(memory_format=torch.contiguous_format)
        for key, x in state.items()
    }
    handle = save(state, tmp_path / "x.safetensors")
    base.zero_()
    handle.get()
    for got in (
        library("safetensors.torch").load_file(tmp_path / "x.safetensors"),
        load(tmp_path / "x.safetensors", "cpu"),
    ):
        assert_same({key: got[key] for key in expected}, expected)


@pytest.mark.parametrize(
    ("state", "name", "error", "cause"),
    [
        ({"a": {"b": torch.ones(1)}}, "x.safetensors", TypeError, "'a' is a dict"),
        ({1: torch.ones(1)}, "x.safetensors", TypeError, "the key 1"),
        ({"a": torch.eye(2).to_sparse()}, "x.safetensors", TypeError, "sparse"),
        ([], "x.safetensors", TypeError, "got list"),
        ({"a": lambda: 0}, "x.pt", TypeError, "cannot be pickled"),
        ({}, "no/x.pt", FileNotFoundError, "folder does not exist"),
        ({}, ".", ValueError, "a folder or a device"),
    ],
)
def test_what_cannot_be_saved_is_refused_at_once(tmp_path, state, name, error, cause):
    with pytest.raises(error, match=cause):
        save(state, tmp_path / name)
    assert list(tmp_path.iterdir()) == []


def test_a_python_that_was_built_against_old_headers_saves_too(path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    save({"x": torch.ones(1)}, path).get()
    assert (load(path, "cpu")["x"], list(path.parent.iterdir())) == (1, [path])


def test_saves_to_one_path_finish_in_order(path):
    handles = [save({"x": torch.full((4 * MIB // 9**k + 1,), k)}, path) for k in range(6)]
    handles[-1].get()
    assert all(handle.ready() for handle in handles)
    assert load(path, "cpu")["x"][0] == 5


@pytest.mark.parametrize("has_nameless_files", [True, False])
def test_a_link_the_mode_and_the_folder_of_the_call_are_kept(path, monkeypatch, has_nameless_files):
    if not has_nameless_files:
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY, raising=False)
    real = path.with_name("real")
    real.touch(0o640)
    path.symlink_to(real)
    monkeypatch.chdir(path.parent)
    handle = save({"x": torch.ones(1)}, path.name)
    monkeypatch.chdir("/")
    handle.get()
    assert (path.is_symlink(), real.stat().st_mode & 0o777, load(real, "cpu")["x"]) == (
        True,
        0o640,
        1,
    )
    assert len(list(path.parent.iterdir())) == 2


@pytest.mark.parametrize("has_nameless_files", [True, False])
def test_a_full_disk_leaves_the_old_file_and_an_unseen_error_is_printed(path, has_nameless_files):
    save({"x": torch.ones(1)}, path).get()
    script = f"""
        import resource
        if not {has_nameless_files}:
            os.O_TMPFILE = os.O_DIRECTORY
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
        large = {{"x": torch.zeros(MIB)}}
        with pytest.raises(OSError, match="{path.name}") as raised:
            save(large, "{path}").get()
        assert raised.value.errno == {errno.EFBIG}
        save(large, "{path}")
        kept = save(large, "{path}")
    """
    assert run_script(script).stderr.count("was not saved") == 2
    assert (load(path, "cpu")["x"], list(path.parent.iterdir())) == (1, [path])


def test_a_kill_in_the_middle_of_a_save_leaves_the_old_file(path):
    save({"x": torch.ones(1)}, path).get()
    script = (
        "import os, sys, torch, mtc_loader\n"
        "os.fsync = lambda descriptor: os.kill(os.getpid(), 9)\n"
        "mtc_loader.save({'x': torch.zeros(999)}, sys.argv[1]).get()"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, path], check=False).returncode
        == -signal.SIGKILL
    )
    assert load(path, "cpu")["x"].tolist() == [1]


def test_the_exit_waits_for_saves_also_those_of_daemons_and_exit_handlers(device, tmp_path):
    script = f"""
        import atexit
        state, fsync = {{"x": torch.ones(MIB, device=device)}}, os.fsync
        os.fsync = lambda descriptor: time.sleep(0.2) or fsync(descriptor)
        thread = threading.Thread(target=save, args=(state, "{tmp_path}/0.pt"), daemon=True)
        thread.start()
        thread.join()
        # Some versions of Python start a thread then, and none waits for it.
        atexit.register(save, state, "{tmp_path}/1.pt")
    """
    run_script(script, device)
    assert [torch.load(tmp_path / f"{k}.pt")["x"].sum() for k in range(2)] == [MIB] * 2
