"""Models on the meta device, inside wrappers, and under other names than their file's."""

import copy

import pytest
import torch
from support import assert_same, library
from torch import nn

from mtc_loader import load_into, save


def new_model():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.LSTM(4, 2))
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    return model


def on_meta(make=new_model):
    with torch.device("meta"):
        return make()


def state_of(model):
    return {key: x.cpu() for key, x in model.state_dict().items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


@pytest.fixture
def saved(path):
    torch.save(state := new_model().state_dict(), path)
    return dict(state)


def test_a_meta_model_is_made_on_the_device_with_its_ties_and_roles(device, path, saved):
    model = on_meta()
    model[0].bias.note = "kept"
    assert load_into(model, path, device=device) == ([], [])
    assert_same(state_of(model), saved)
    assert {x.device for x in model.state_dict().values()} == {device}
    assert model[0].weight is model[2].weight
    assert [x.requires_grad for x in (model[0].bias, model[2].bias)] == [True, False]
    assert model[0].bias.note == "kept"
    assert model(torch.rand(3, 4, device=device))[0].shape == (3, 2)


@pytest.mark.parametrize("as_mapping", [False, True])
def test_a_meta_target_is_refused_without_a_place_to_make_it(path, saved, as_mapping):
    target, options = (on_meta().state_dict(), {"device": "cpu"}) if as_mapping else (on_meta(), {})
    with pytest.raises(RuntimeError, match=r'meta device.*"0\.weight".*and 8 more'):
        load_into(target, path, strict=False, **options)


@pytest.mark.parametrize("lack", ["key", "key under a hook", "buffer", "shape"])
def test_if_a_meta_tensor_would_stay_unfilled_nothing_changes(device, path, saved, lack):
    model = on_meta()
    if lack == "buffer":
        model[2].register_buffer("bias_mask", torch.ones(2, device="meta"), persistent=False)
    elif lack == "shape":
        torch.save(saved | {"2.bias": torch.ones(9)}, path)
    else:
        torch.save({key: x for key, x in saved.items() if key != "2.bias"}, path)
    if "hook" in lack:
        model[2].register_load_state_dict_pre_hook(lambda *_: None)
    before = [*model.parameters(), *model.buffers()]
    with pytest.raises(RuntimeError, match=r"2\.bias"):
        load_into(model, path, strict=False, device=device)
    assert list(map(id, [*model.parameters(), *model.buffers()])) == list(map(id, before))


def test_a_hook_may_fill_a_meta_tensor_and_an_old_batch_norm_starts_at_zero(device, path, saved):
    def rename(_module, state, prefix, *_):
        state[prefix + "bias"] = state.pop(prefix + "offset")

    model, state = on_meta(), dict(saved)
    model[2].register_load_state_dict_pre_hook(rename)
    state["2.offset"] = state.pop("2.bias")
    del state["1.num_batches_tracked"]
    torch.save(state, path)
    load_into(model, path, device=device)
    assert_same(state_of(model), saved)


def test_the_real_buffers_of_an_empty_model_follow_it(device, path, saved):
    with library("accelerate").init_empty_weights():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    load_into(model, path, strict=False, device=device)
    assert {x.device for x in model.state_dict().values()} == {device}


def with_a_part():
    model = nn.Linear(4, 4)
    model.register_buffer("corner", model.weight.detach()[1:3, ::2])
    return model


@pytest.mark.parametrize("is_meta", [False, True])
def test_a_weight_that_lies_inside_another_needs_no_name(device, path, is_meta):
    torch.save(state := nn.Linear(4, 4).state_dict(), path)
    with torch.device("meta" if is_meta else device):
        model = with_a_part()
    assert load_into(model, path, device=device) == ([], [])
    assert torch.equal(model.corner.cpu(), state["weight"][1:3, ::2])
    torch.save({"corner": torch.ones(2, 2), "bias": torch.ones(4)}, path)
    assert load_into(model, path, strict=False) == (["weight"], [])


def checkpointed(model):
    wrap = library("torch.distributed.algorithms._checkpoint.checkpoint_wrapper").checkpoint_wrapper
    return nn.Sequential(*map(wrap, model))


WRAPPERS = {
    "compiled": torch.compile,
    "compiled layers": lambda model: nn.Sequential(*map(torch.compile, model)),
    "parallel": nn.DataParallel,
    "checkpointed": checkpointed,
    "all": lambda model: torch.compile(nn.DataParallel(checkpointed(model))),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("whose", ["plain", "own"])
def test_a_wrapped_model_takes_the_plain_file_and_its_own(device, path, saved, wrapper, whose):
    source = new_model()
    source.load_state_dict(saved)
    state = source.state_dict() if whose == "plain" else WRAPPERS[wrapper](source).state_dict()
    del state[[key for key, x in state.items() if x.shape == (4, 4)][1]]
    torch.save(state, path)
    model = new_model().to(device)
    assert load_into(WRAPPERS[wrapper](model), path) == ([], [])
    assert_same(state_of(model), saved)


def test_rename_moves_and_skips_keys_and_the_versions_follow(path):
    state = nn.ModuleDict({"net": new_model(), "head": nn.Linear(1, 1)}).state_dict()
    torch.save(state, path)
    model = new_model()

    def rename(key):
        return key.removeprefix("net.") if key.startswith("net.") else None

    assert load_into(model, path, rename=rename) == ([], [])
    assert torch.equal(model[0].bias, state["net.0.bias"])
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        load_into(model, path, rename=lambda key: None if "tracked" in key else rename(key))
    with pytest.raises(ValueError, match="would both fill 'x'"):
        load_into(model, path, rename=lambda _: "x")


@pytest.mark.parametrize(
    ("change", "cure"),
    [
        (lambda state: {f"a.b.{key}": x for key, x in state.items()}, 'without the prefix "a.b."'),
        (lambda state: {"weight_ih_l0": state["3.weight_ih_l0"]}, 'with the prefix "3."'),
        (lambda state: {"ema": state, "epoch": 3}, 'entry "ema"'),
    ],
)
def test_a_file_of_which_no_key_is_used_is_refused_with_the_cure(path, saved, change, cure):
    torch.save(change(saved), path)
    with pytest.raises(RuntimeError, match=cure):
        load_into(new_model(), path, strict=False)


def test_weights_may_be_under_the_entry_model(device, path, saved):
    save({"model": saved, "step": 3, "generator": torch.get_rng_state()}, path).get()
    model = new_model().to(device)
    assert load_into(model, path) == ([], [])
    assert_same(state_of(model), saved)
    torch.save(saved | {"model": {"depth": 3}}, path)
    assert load_into(new_model(), path, strict=False) == ([], ["model"])


def test_an_error_lists_a_few_keys_and_counts_the_rest(path):
    torch.save({f"{kind}{k}": torch.ones(2) for kind in "ab" for k in range(500)}, path)
    with pytest.raises(RuntimeError) as raised:
        load_into({f"{kind}{k}": torch.ones(3) for kind in "bc" for k in range(500)}, path)
    assert str(raised.value).count("and 495 more") == 3
    assert len(str(raised.value)) < 1000


class Watching(nn.Linear):
    def get_extra_state(self):
        return None

    def set_extra_state(self, _state):
        self.watch()


@pytest.mark.parametrize("code", ["before", "after", "extra state"])
def test_a_models_code_sees_earlier_modules_filled_and_later_ones_not(device, path, code):
    def make():
        middle = (Watching if code == "extra state" else nn.Linear)(1, 1)
        return nn.Sequential(
            nn.Linear(1, 1), nn.Sequential(nn.Linear(1, 1), middle), nn.Linear(1, 1)
        )

    def run(model, fill):
        seen, middle = [], model[1][1]
        middle.watch = lambda *_: seen.extend(x.item() for x in model.parameters())
        if code != "extra state":
            kind = "pre" if code == "before" else "post"
            getattr(middle, f"register_load_state_dict_{kind}_hook")(lambda *_: middle.watch())
        fill(model, path)
        return seen, state_of(model[2])

    torch.save(make().state_dict(), path)
    model = make().to(device)
    plain = run(copy.deepcopy(model), lambda model, path: model.load_state_dict(torch.load(path)))
    assert_same(run(model, load_into), plain)


def test_extra_state_may_resize_a_submodule(device, path):
    class Growing(nn.Module):
        def __init__(self, rows):
            super().__init__()
            self.set_extra_state(rows)

        def get_extra_state(self):
            return self.table.num_embeddings

        def set_extra_state(self, rows):
            self.table = nn.Embedding(rows, 2, device=device)

    torch.save((saved := Growing(5)).state_dict(), path)
    load_into(model := Growing(2), path)
    assert torch.equal(model.table.weight, saved.table.weight)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_plain_attribute_on_the_meta_device_is_named_unless_a_hook_derives_it(tmp_path):
    saved = nn.utils.weight_norm(nn.Linear(2, 2))
    torch.save(saved.state_dict(), tmp_path / "x.pt")
    with torch.device("meta"):
        normed, plain = nn.utils.weight_norm(nn.Linear(2, 2)), nn.Linear(2, 2)
        plain.mix = torch.eye(2)
    load_into(normed, tmp_path / "x.pt", device="cpu")
    assert torch.equal(normed(torch.ones(2)), saved(torch.ones(2)))
    with pytest.raises(RuntimeError, match=r'neither parameters nor buffers.*"mix"'):
        load_into(plain, tmp_path / "x.pt", device="cpu")
