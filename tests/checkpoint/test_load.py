import argparse
import io
import json
import mmap
import pickle
import random
import struct
import tarfile
import zipfile

import pytest
import torch
from support import MIB, assert_same, stall, storage_of

from mtc_loader import load, load_into
from mtc_loader._checkpoint import slow, torch_zip

safetensors = pytest.importorskip("safetensors.torch")


class Summed:
    """Reads its tensor while it is being unpickled."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __setstate__(self, state):
        self.total = state["tensor"].sum().item()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


@pytest.fixture
def _fast_route_only(monkeypatch):
    monkeypatch.delattr(slow, "load")


def training_state():
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8)
    )
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(4, 8)).sum().backward()
    optimizer.step()
    big = torch.rand(1100, 900)
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "views": [big, big.t(), big[3:, ::2], big[5, 5]],
        "parameter": model[0].bias,
        "odd": [
            torch.ones(0),
            torch.ones(0).long(),
            torch.ones(3).to(torch.uint16),
            big.bfloat16(),
        ],
    }


def rewrite(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in records.items():
            archive.writestr(name, change(name.partition("/")[2], data))


def write_safetensors(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


@pytest.mark.usefixtures("_fast_route_only")
@pytest.mark.parametrize("weights_only", [True, False])
def test_a_training_state_comes_back_as_from_torch_load(device, path, weights_only):
    torch.save(training_state(), path)
    expected = torch.load(path, map_location=device)
    result = load(path, device, weights_only=weights_only)
    path.write_bytes(b"\0" * path.stat().st_size)
    assert_same(result, expected)
    model = result["model"]
    assert model._metadata == expected["model"]._metadata
    assert storage_of(model["0.weight"]) == storage_of(model["2.weight"])
    assert len({storage_of(view) for view in result["views"]}) == 1
    assert result["views"][0].untyped_storage().resizable()


@pytest.mark.usefixtures("_fast_route_only")
def test_what_reads_its_values_while_unpickling_sees_them(device, path):
    torch.save([Summed(torch.ones(8 * MIB)), torch.eye(300).to_sparse()], path)
    summed, sparse = load(path, device, weights_only=False)
    assert summed.total == 8 * MIB
    assert_same(sparse.to_dense(), torch.eye(300, device=device))


def test_weights_only_is_the_default(path):
    torch.save(Summed(torch.ones(1)), path)
    with pytest.raises(pickle.UnpicklingError, match=r"(?s)model\.pt.*weights_only"):
        load(path, "cpu")


@pytest.mark.parametrize(("name", "weights_only"), [("x.pt", None), ("x.safetensors", False)])
def test_none_and_the_name_safetensors_let_no_code_run(tmp_path, monkeypatch, name, weights_only):
    torch.save({"x": argparse.Namespace()}, tmp_path / name)
    if weights_only is False:
        monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(pickle.UnpicklingError):
        load(tmp_path, "cpu", weights_only=weights_only)
    with pytest.raises(pickle.UnpicklingError):
        load_into({}, tmp_path, strict=False, weights_only=weights_only)


@pytest.mark.parametrize("form", ["legacy", "compressed", "file object", "changed API", "repacked"])
def test_other_forms_give_the_same_result(device, path, form, monkeypatch, take_away):
    state = training_state()
    del state["odd"][2]  # torch.load cannot read the newer dtypes from the legacy format.
    torch.save(state, path, _use_new_zipfile_serialization=form != "legacy")
    safely = form != "legacy"  # Torch 2.16 refuses that format under weights_only.
    expected = torch.load(path, map_location=device, weights_only=safely)
    if form in ("compressed", "repacked"):
        rewrite(path, compression=zipfile.ZIP_DEFLATED * (form == "compressed"))
    if form == "changed API":
        take_away("_load")
        monkeypatch.delattr(torch_zip, "_load_directly")
    source = io.BytesIO(path.read_bytes()) if form == "file object" else str(path)
    assert_same(load(source, device, weights_only=safely), expected)


@pytest.mark.filterwarnings("ignore")
def test_the_tar_archives_of_the_first_versions(path):
    storage = pickle.dumps((1, "cpu", torch.FloatStorage)) + struct.pack("<q2f", 2, 3, 4)
    members = {
        "storages": pickle.dumps(1) + storage + pickle.dumps([]),
        "tensors": pickle.dumps(1) + pickle.dumps((2, 1, None)) + struct.pack("<4q", 1, 2, 1, 0),
        "pickle": b"(dVx\nP2\ns.",
    }
    with tarfile.open(path, "w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    assert_same(load(path, "cpu", weights_only=False), {"x": torch.tensor([3.0, 4.0])})
    with pytest.raises((ValueError, pickle.UnpicklingError), match="weights_only"):
        load(path, "cpu")


class Remote:
    """Has no more than `torch.load` needs, and returns less than it is asked for."""

    def __init__(self, data):
        self._file = io.BytesIO(b"before" + data)
        self._file.seek(6)
        self.seek, self.tell = self._file.seek, self._file.tell

    def read(self, size=-1):
        return self._file.read(min(size, 1000))


class Unseekable(Remote):
    def __init__(self, data):
        self._file = io.BytesIO(data)


def mapped(data):
    memory = mmap.mmap(-1, len(data))
    memory[:] = data
    return memory


@pytest.mark.parametrize("kind", [Remote, Unseekable, mapped])
@pytest.mark.parametrize("save", [torch.save, safetensors.save_file])
def test_any_file_object_will_do(path, kind, save):
    state = {"x": torch.rand(10_000)}
    save(state, path)
    assert_same(load(kind(path.read_bytes()), "cpu"), state)


@pytest.mark.parametrize("dtype", [None, torch.half])
def test_the_meta_device(path, dtype):
    weight = torch.ones(99)
    for save, tied in ((torch.save, weight), (safetensors.save_file, weight.clone())):
        save({"a": weight, "tied": tied}, path)
        result = load(path, "meta", dtype=dtype)["tied"]
        assert (result.is_meta, result.shape, result.dtype) == (True, (99,), dtype or torch.float)


@pytest.mark.filterwarnings("ignore:Environment variable")
def test_torchs_own_settings_mean_what_they_mean_there(path, monkeypatch):
    torch.save(argparse.Namespace(a=1), path)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with torch.utils.serialization.config.patch({"load.mmap": True}):
        assert load(path, "cpu").a == 1
    with pytest.raises(pickle.UnpicklingError):
        load(path, "cpu", weights_only=True)
    monkeypatch.delenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(pickle.UnpicklingError):
        load(path, "cpu", weights_only=False)


def test_a_parameter_of_torchs_that_we_do_not_know_means_the_plain_route(path, monkeypatch):
    def new_load(zip_file, map_location, pickle_module, overall_storage=None, check=0, **options):
        assert overall_storage is None
        return old_load(zip_file, map_location, pickle_module, **options)

    old_load = torch.serialization._load
    monkeypatch.setattr(torch.serialization, "_load", new_load)
    torch.save(torch.ones(2), path)
    assert_same(load(path, "cpu"), torch.ones(2))


@pytest.mark.filterwarnings("ignore")
def test_sparse_indices_are_refused_where_torch_refuses_them(path):
    def outcome(read):
        try:
            return read(path, "cpu").shape
        except (RuntimeError, ValueError, pickle.UnpicklingError):
            return "refused"

    torch.save(torch.sparse_coo_tensor([[9]], [1.0], (2,), check_invariants=False), path)
    assert outcome(load) == outcome(torch.load)


def test_the_other_byte_order(device, path):
    tensor = torch.arange(5, dtype=torch.int32)
    torch.save(tensor, path)
    swapped = {"byteorder": b"big", "data/0": tensor.numpy().byteswap().tobytes()}
    rewrite(path, swapped.get)
    assert_same(load(path, device), tensor.to(device))


@pytest.mark.parametrize("as_object", [False, True])
def test_safetensors_are_told_by_their_content(device, path, as_object):
    dtypes = (torch.bool, torch.bfloat16, torch.float8_e5m2, torch.int64)
    state = {str(dtype): torch.rand(3, 7).mul(9).to(dtype) for dtype in dtypes}
    state |= {"big": torch.rand(MIB + 3), "empty": torch.ones(0, 2), "scalar": torch.tensor(1.0)}
    safetensors.save_file(state, path, metadata={"format": "pt"})
    result = load(io.BytesIO(path.read_bytes()) if as_object else path, device)
    expected = safetensors.load_file(path, str(device))
    assert_same(dict(sorted(result.items())), dict(sorted(expected.items())))


@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.999])
def test_a_truncated_file_is_refused_by_name(device, path, form, kept):
    state = {"weight": torch.rand(10_000)}
    if form == "safetensors":
        safetensors.save_file(state, path)
    else:
        torch.save(state, path, _use_new_zipfile_serialization=form == "zip")
    if form == "legacy":
        try:
            torch.load(path, weights_only=True)
        except pickle.UnpicklingError:
            pytest.skip("this torch refuses every legacy file under weights_only")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=r"cannot load .*model\.pt"):
        load(path, device)


def test_a_foreign_file_is_refused(path):
    path.write_text("epoch,loss\n1,0.5\n")
    with pytest.raises(ValueError, match=r"model\.pt: it is neither"):
        load(path, "cpu")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "hello")
    with pytest.raises(ValueError, match=r"not one of torch\.save"):
        load(path, "cpu")


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("lie", ["short record", "storage size", "shape"])
def test_a_pickle_whose_sizes_lie_is_refused(device, path, lie, compression):
    torch.save(torch.ones(70_000), path)
    true, false = (b"J" + number.to_bytes(4, "little") for number in (70_000, 2**31 - 1))

    def change(name, data):
        if lie == "short record":
            return data[:-4] if name == "data/0" else data
        if name != "data.pkl":
            return data
        before, _, after = data.partition(true) if lie == "storage size" else data.rpartition(true)
        return before + false + after

    rewrite(path, change, compression)
    with pytest.raises(ValueError, match=r"cannot load .*model\.pt"):
        load(path, device)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([([2**40], [0, 2**42])], "past its last byte"),
        ([([3], [0, 8])], "does not fit its offsets"),
        ([([2], [0, 8]), ([1], [4, 8])], "overlaps"),
        ([([1], [4, 8])], "belong to no tensor"),
        ([([-2], [0, 8])], "no valid shape"),
        ([([2], [-8, 0])], "no valid offsets"),
    ],
)
def test_a_safetensors_header_that_lies_is_refused(path, entries, cause):
    header = {
        f"t{index}": {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        for index, (shape, offsets) in enumerate(entries)
    }
    write_safetensors(path, header, bytes(8))
    with pytest.raises(ValueError, match=cause):
        load(path, "cpu")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("save", [torch.save, safetensors.save_file])
def test_fuzzed_files_load_or_get_an_error_that_names_them(path, save):
    save({"a": torch.ones(2, 3), "b": torch.arange(4)}, path)
    original = path.read_bytes()
    draw = random.Random(0)
    outcomes = set()
    for _ in range(3000):
        data = bytearray(original)
        for _ in range(draw.randint(1, 3)):
            data[draw.randrange(len(data))] = draw.choice([0, 255, *b"19-", draw.randrange(256)])
        path.write_bytes(data)
        try:
            load(path, "cpu")
            outcomes.add("loaded")
        except (ValueError, pickle.UnpicklingError) as error:
            outcomes.add("named" if "model.pt" in str(error) else repr(error))
    assert outcomes == {"loaded", "named"}


@pytest.mark.gpu
def test_a_load_behind_queued_work_does_not_write_memory_that_is_still_read(path):
    torch.save(torch.zeros(MIB), path)
    load(path, "cuda")
    ones, seen = torch.ones(MIB, device="cuda"), torch.empty(MIB, device="cuda")
    stall()
    seen.copy_(ones)
    del ones
    assert load(path, "cuda").eq(0).all()
    assert seen.eq(1).all()


def test_a_trusted_class_that_reads_values_is_waited_for(device, path):
    torch.save({"c\n": 1, "summed": Summed(torch.ones(8 * MIB))}, path)
    with torch.serialization.safe_globals([Summed]):
        assert load(path, device)["summed"].total == 8 * MIB


def test_a_deflated_archive_may_name_its_storages_in_capitals(device, path):
    """PyTorch's reader finds a record whatever the case of its name."""
    saved = io.BytesIO()
    torch.save({"x": torch.arange(10.0)}, saved)
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name.replace("/data/", "/DATA/"), old.read(name))
    assert_same(load(path, device), torch.load(path, map_location=device))
