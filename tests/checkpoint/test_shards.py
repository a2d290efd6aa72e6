"""Folders, indexes and lists of files, and casts on the way."""

import json
import os

import pytest
import torch
from support import assert_same, library, run_script, storage_of

from mtc_loader import load, load_into

safetensors = pytest.importorskip("safetensors.torch")

INDEX = "model.safetensors.index.json"
PARTS = [{f"{k}.w": torch.rand(300, 300), f"{k}.n": torch.arange(k + 1)} for k in range(4)]
WHOLE = {key: value for part in PARTS for key, value in part.items()}


def write_index(folder, homes, encoding="utf-8"):
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}), encoding)


def assert_is_whole(result, device="cpu"):
    assert_same({key: result[key] for key in WHOLE}, {k: x.to(device) for k, x in WHOLE.items()})
    assert len(result) == len(WHOLE)


@pytest.fixture(params=[safetensors.save_file, torch.save], ids=["safetensors", "torch"])
def shards(request, tmp_path):
    paths = [tmp_path / f"model-{k + 1:05}-of-00004.safetensors" for k in range(4)]
    for part, path in zip(PARTS, paths, strict=True):
        request.param(part, path)
    write_index(tmp_path, {key: paths[int(key[0])].name for key in WHOLE})
    return paths


def test_a_folder_an_index_and_a_list_give_the_merged_dict(device, tmp_path, shards):
    for f in (tmp_path, str(tmp_path / INDEX), shards, tuple(map(str, shards))):
        assert_is_whole(load(f, device), device)
        target = {key: torch.zeros_like(x, device=device) for key, x in WHOLE.items()}
        assert load_into(target, f) == ([], [])
        assert_is_whole(target, device)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_an_editor_has_saved(tmp_path, shards, encoding):
    write_index(tmp_path, {key: f"./{shards[int(key[0])].name}" for key in WHOLE}, encoding)
    assert_is_whole(load(tmp_path, "cpu"))


def remove(shards):
    shards[2].unlink()


def truncate(shards):
    os.truncate(shards[2], shards[2].stat().st_size - 9)


def repeat_a_key(shards):
    for k in (0, 2):
        safetensors.save_file(PARTS[k] | {"unlisted": torch.ones(1)}, shards[k])


def drop_a_key(shards):
    safetensors.save_file({"2.w": PARTS[2]["2.w"]}, shards[2])


def save_no_dict(shards):
    torch.save([1], shards[2])


def leave_a_pointer(shards):
    shards[2].write_text("version https://git-lfs.github.com/spec/v1\n")


@pytest.mark.parametrize(
    ("damage", "error", "cause"),
    [
        (remove, FileNotFoundError, "00003-of"),
        (truncate, ValueError, "00003-of.*truncated"),
        (repeat_a_key, ValueError, r"'unlisted' is in both .*00001-of.*00003-of"),
        (drop_a_key, ValueError, r"'2\.n' in .*00003-of"),
        (save_no_dict, ValueError, "00003-of.*list"),
        (leave_a_pointer, ValueError, "00003-of.*git lfs pull"),
    ],
)
def test_a_bad_shard_is_named_and_nothing_is_written(tmp_path, shards, damage, error, cause):
    damage(shards)
    target = {key: torch.zeros_like(value) for key, value in WHOLE.items()}
    for call in (lambda: load(tmp_path, "cpu"), lambda: load_into(target, tmp_path, strict=False)):
        with pytest.raises(error, match=cause):
            call()
    assert not any(map(torch.any, target.values()))


@pytest.mark.parametrize("name", ["{}/x.pt", "../x.pt", "inner/../../x.pt", ""])
def test_a_shard_outside_the_folder_is_refused(tmp_path, name):
    torch.save({"a": torch.ones(1)}, tmp_path / "x.pt")
    (tmp_path / "model" / "inner").mkdir(parents=True)
    write_index(tmp_path / "model", {"a": name.format(tmp_path)})
    with pytest.raises(ValueError, match="outside its folder"):
        load(tmp_path / "model", "cpu")


@pytest.mark.parametrize("text", ["", "[]", '{"weight_map": {}}', '{"weight_map": {"a": 1}}'])
def test_a_bad_index_is_named(tmp_path, text):
    (tmp_path / INDEX).write_text(text)
    with pytest.raises(ValueError, match=r"cannot load .*index\.json"):
        load(tmp_path, "cpu")


@pytest.mark.parametrize(
    "names",
    [
        ["best.ckpt", "config.json", "._best.ckpt"],
        ["model.safetensors", "optimizer.pt", "rng_state.pth", "training_args.bin"],
        ["pytorch_model.bin", "tf_model.h5.index.json"],
        ["model-00001-of-00001.safetensors"],
    ],
)
def test_a_folders_one_weights_file_is_found(tmp_path, names):
    for name in names:
        torch.save(name, tmp_path / name)
    assert load(tmp_path, "cpu") == names[0]


@pytest.mark.parametrize(
    "names",
    [
        ["a.pt", "b.safetensors"],
        ["model.safetensors", "pytorch_model.bin"],
        [INDEX, "pytorch_model.bin.index.json"],
        ["pytorch_model.bin.index.json", "model.safetensors"],
        ["model.safetensors.index.fp16.json", "model.safetensors"],
        ["optimizer.index.json", "model.safetensors"],
        ["model-00001-of-00002.safetensors"],
    ],
)
def test_an_ambiguous_folder_lists_its_candidates(tmp_path, names):
    for name in names:
        (tmp_path / name).write_text(json.dumps({"weight_map": {"a": "part"}}))
    (tmp_path / "part").touch()
    with pytest.raises(ValueError, match="Pass") as caught:
        load(tmp_path, "cpu")
    assert str(names) in str(caught.value)


def test_an_index_with_none_of_its_shards_yields(tmp_path, shards):
    other = tmp_path / "pytorch_model.bin.index.json"
    other.write_text(json.dumps({"weight_map": {"0.w": "pytorch_model-00001-of-00002.bin"}}))
    torch.save({}, tmp_path / "adapter_model.bin")
    assert_is_whole(load(tmp_path, "cpu"))
    other.unlink()
    for shard in shards:
        shard.unlink()
    with pytest.raises(FileNotFoundError, match="00001-of"):
        load(tmp_path, "cpu")
    # This is what a second save_pretrained() leaves, if that one needs no shards.
    safetensors.save_file(WHOLE, tmp_path / "model.safetensors")
    assert_is_whole(load(tmp_path, "cpu"))
    write_index(tmp_path, dict.fromkeys(WHOLE, "model.safetensors"))
    assert_is_whole(load(tmp_path, "cpu"))


def test_nothing_to_load_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no"):
        load(tmp_path, "cpu")
    with pytest.raises(ValueError, match="empty"):
        load([], "cpu")


@pytest.mark.parametrize("dtype", [torch.bfloat16, {"1.w": torch.half, torch.int64: torch.int8}])
def test_shards_are_cast_on_the_way(device, tmp_path, shards, dtype):
    def cast(key, value):
        if isinstance(dtype, dict):
            return value.to(dtype.get(key, dtype.get(value.dtype, value.dtype)))
        return value.to(dtype) if value.is_floating_point() else value

    result = load(tmp_path, device, dtype=dtype)
    for path in shards:
        path.write_bytes(bytes(path.stat().st_size))
    expected = {key: cast(key, value.to(device)) for key, value in WHOLE.items()}
    assert_same({key: result[key] for key in WHOLE}, expected)


@pytest.mark.parametrize("nested", [False, True])
def test_a_cast_keeps_strides_structure_and_a_state_dicts_ties(device, tmp_path, nested):
    state, weight = torch.nn.BatchNorm1d(2).state_dict(), torch.rand(4, 6)
    state.update(a=weight, tied=weight, turned=weight.t(), gaps=weight[:, ::2], none=weight[:0])
    torch.save({"model": state, "epoch": 3} if nested else state, tmp_path / "model.pt")
    result = load(tmp_path, device, dtype=torch.half)
    result = result["model"] if nested else result
    expected = {k: x.to(device).half() if x.is_floating_point() else x for k, x in state.items()}
    assert_same(dict(result), {key: x.to(device) for key, x in expected.items()})
    assert result._metadata == state._metadata
    assert nested or storage_of(result["a"]) == storage_of(result["tied"])


def test_a_cast_keeps_ties_on_the_slow_route_too(device, tmp_path):
    weight = torch.rand(3)
    torch.save({"a": weight, "tied": weight.detach()}, tmp_path / "model.pt")
    with (tmp_path / "model.pt").open("rb") as file:
        result = load(file, device, dtype=torch.half)
    assert_same(result["tied"], weight.to(device).half())
    assert result["a"].data_ptr() == result["tied"].data_ptr()


def test_what_save_pretrained_writes_also_in_the_cache(device, tmp_path):
    transformers = library("transformers")
    sizes = {"vocab_size": 500, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    saved, model = (transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)) for _ in "ab")
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    saved.save_pretrained(blobs, max_shard_size="50KB")
    snapshot.mkdir(parents=True)
    for number, file in enumerate(list(blobs.iterdir())):
        file.rename(blobs / str(number))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    assert len(list(snapshot.glob("*.safetensors"))) >= 3
    assert load(snapshot, device).keys() == saved.state_dict().keys() - {"lm_head.weight"}
    assert load_into(model.to(device, torch.bfloat16), snapshot) == ([], [])
    assert_same(dict(model.state_dict()), dict(saved.to(device, torch.bfloat16).state_dict()))


@pytest.mark.usefixtures("shards")
def test_an_index_wins_over_the_whole_model_of_its_name(tmp_path):
    safetensors.save_file({"old": torch.ones(1)}, tmp_path / "model.safetensors")
    assert_is_whole(load(tmp_path, "cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["load(path, device)", "load_into({'x': x.to(device)}, path)"])
@pytest.mark.parametrize(("target", "pins"), [("cuda:0", True), ("cpu", False)])
def test_staging_is_pinned_before_the_headers_are_read(tmp_path, call, target, pins):
    path = tmp_path / "zeros.pt"
    path.write_bytes(bytes(1 << 24))
    script = f"""
        import pytest
        from mtc_loader import _C
        path, x = {str(path)!r}, torch.ones(1)
        pytest.raises(ValueError, lambda: {call}).match("neither")
        _C.stop_threads()
        assert (Prefetcher([], "cpu").stats().staging_bytes > 0) == {pins}
    """
    run_script(script, target)


def test_the_index_decides_between_two_copies(device, tmp_path, shards):
    safetensors.save_file(
        PARTS[2] | {key: x + 1 for key, x in (PARTS[0] | PARTS[3]).items()}, shards[2]
    )
    assert_is_whole(load(tmp_path, device), device)
    target = {key: torch.zeros_like(x, device=device) for key, x in WHOLE.items()}
    load_into(target, tmp_path)
    assert_is_whole(target, device)


def test_an_index_may_list_a_tied_name_that_its_shard_has_dropped(tmp_path, shards):
    write_index(tmp_path, {key: shards[int(key[0])].name for key in [*WHOLE, "1.tied"]})
    target = {key: torch.zeros_like(x) for key, x in WHOLE.items()}
    assert load_into(target | {"1.tied": target["0.w"]}, tmp_path) == ([], [])
    assert_is_whole(target)


@pytest.mark.parametrize("name", ["index.json", "model.index (1).json", "x.index.JSON", "list"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_index_that_is_named_in_the_call_is_read_whatever_its_name(
    tmp_path, shards, name, encoding
):
    write_index(tmp_path, {key: shards[int(key[0])].name for key in WHOLE}, encoding)
    assert_is_whole(load((tmp_path / INDEX).rename(tmp_path / name), "cpu"))


def test_a_variant_may_be_any_string(tmp_path, shards):
    (tmp_path / INDEX).rename(tmp_path / "model.safetensors.index.step-100.v2.json")
    assert_is_whole(load(tmp_path, "cpu"))


@pytest.mark.parametrize("length", [0x7B, 0x17B, 0x207B])
def test_a_safetensors_file_that_begins_with_a_brace_is_no_index(tmp_path, length):
    header = json.dumps({"x": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).ljust(length)
    (tmp_path / "x.json").write_bytes(length.to_bytes(8, "little") + header.encode() + b"\7")
    assert load(tmp_path / "x.json", "cpu")["x"].item() == 7


@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint_is_recognised(tmp_path):
    library("torch.distributed.checkpoint").save(dict(WHOLE), checkpoint_id=tmp_path)
    torch.save({}, tmp_path / "scheduler.pt")
    for f in (tmp_path, *tmp_path.glob("*.distcp")):
        with pytest.raises(ValueError, match=r"dcp\.load"):
            load(f, "cpu")


def test_a_cast_keeps_ties_at_any_depth_step_counters_and_what_cannot_be_cast(device, tmp_path):
    weight, packed = (
        torch.nn.Parameter(torch.rand(3)),
        torch.ones(2).byte().view(torch.float4_e2m1fn_x2),
    )
    optimizer = torch.optim.Adam([weight])
    weight.sum().backward()
    optimizer.step()
    optimizer.state[weight]["step"].fill_(1001)
    model = {"a": weight.detach(), "b": weight.detach(), "step": torch.ones(()), "packed": packed}
    torch.save({"models": [(model,)], "optimizer": optimizer.state_dict()}, tmp_path / "run.pt")
    torch.save(model, tmp_path / "flat.pt")
    run, flat = (load(tmp_path / x, device, dtype=torch.bfloat16) for x in ("run.pt", "flat.pt"))
    for each in (run["models"][0][0], flat):
        assert each["a"] is each["b"]
        assert [x.dtype for x in each.values()] == [torch.bfloat16] * 3 + [packed.dtype]
        assert each["packed"].view(torch.uint8).tolist() == [1, 1]
    state = run["optimizer"]["state"][0]
    assert (state["step"].item(), state["exp_avg"].dtype) == (1001, torch.bfloat16)
