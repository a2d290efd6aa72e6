"""`load_into` leaves a model as `load_state_dict` does, or else as it was."""

import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from recorder import QUIET, recorder_class, shuffled
from support import MIB, assert_same, library, run_script, stall
from torch import nn

from mtc_loader import load_into
from mtc_loader._checkpoint import filling

safetensors = pytest.importorskip("safetensors.torch")


class Counting(nn.Linear):
    """Its extra state depends on its own weight."""

    def __init__(self):
        super().__init__(4, 4)
        self.extra = {"steps": torch.rand(2)}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state | {"seen": self.weight.detach().cpu().clone()}


def new_model():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Conv2d(3, 5, 2))
    model[2].weight = model[0].weight
    model[1](torch.rand(4, 8))
    model.register_buffer("passing", torch.rand(2), persistent=False)
    model.register_buffer("empty", torch.rand(0, 2))
    return model


def snapshot(model):
    return copy.deepcopy(dict(model.state_dict()))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


@pytest.fixture
def filled(monkeypatch):
    """The addresses of the tensors that the engine has filled."""
    addresses, add = [], filling._Filler.add

    def noting(self, target, stored):
        addresses.append(target.data_ptr())
        add(self, target, stored)

    monkeypatch.setattr(filling._Filler, "add", noting)
    return addresses


def assert_loads_plainly(model, path, **options):
    plain = copy.deepcopy(model)
    expected = plain.load_state_dict(torch.load(path, "cpu"), **options)
    result = load_into(model, path, **options)
    path.write_bytes(bytes(path.stat().st_size))
    assert (type(result), result) == (type(expected), expected)
    assert_same(snapshot(model), snapshot(plain))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_model_is_filled_in_place(device, path, filled, dtype, layout):
    torch.save(new_model().state_dict(), path)
    model = new_model().to(device, dtype, memory_format=layout)
    addresses = {x.data_ptr() for x in model.state_dict().values() if x.numel()}
    version = model[3].weight._version
    assert_loads_plainly(model, path)
    assert sorted(filled) == sorted(addresses)
    assert {x.data_ptr() for x in model.state_dict().values() if x.numel()} == addresses
    assert model[3].weight._version > version


@st.composite
def views(draw, shape):
    """Makes a tensor of that shape inside a larger one, and returns both."""
    order = draw(st.permutations(range(len(shape))))
    step, lead = draw(st.sampled_from([1, 1, 2])), draw(st.integers(0, 1))
    dtype = draw(st.sampled_from([torch.float32, torch.float16, torch.int64, torch.uint8]))

    def make(device):
        whole = torch.rand([3, *(shape[dim] * step + lead for dim in order)]).mul(99)
        whole = whole.to(device, dtype)
        inner = whole[(1, *[slice(lead, None, step)] * len(shape))]
        return whole, inner.permute([order.index(dim) for dim in range(len(shape))])

    return make


@settings(max_examples=60)
@given(st.data())
def test_any_strides_and_dtypes_in_any_pieces(device, path, monkeypatch, data):
    size = data.draw(st.sampled_from([8, 100, 4096]))
    monkeypatch.setattr(filling, "_BUFFER_BYTES", {"cpu": size, "cuda": size})
    shapes = data.draw(st.lists(st.lists(st.integers(1, 6), max_size=3), min_size=1, max_size=5))
    saved = {str(k): data.draw(views(shape))("cpu")[1] for k, shape in enumerate(shapes)}
    torch.save(saved, path)
    makers, outcomes = [data.draw(views(shape)) for shape in shapes], []
    for is_ours in (False, True):
        torch.manual_seed(0)
        wholes, targets = zip(*(make(device) for make in makers), strict=True)
        if is_ours:
            load_into(dict(zip(saved, targets, strict=True)), path)
        else:
            _ = [x.copy_(y) for x, y in zip(targets, saved.values(), strict=True)]
        outcomes.append(wholes)
    assert_same(*outcomes)


@pytest.mark.parametrize("kept", ["0.weight", "2.weight"])
def test_a_tied_weight_needs_one_of_its_names(device, path, kept):
    state = snapshot(new_model())
    ties = {"0.weight", "2.weight"}
    safetensors.save_file({k: x for k, x in state.items() if k not in ties - {kept}}, path)
    model = new_model().to(device)
    assert load_into(model, path) == ([], [])
    assert model[0].weight is model[2].weight
    assert_same(snapshot(model.cpu()), state)


def test_of_tensors_that_share_memory_the_last_one_wins(device, path):
    model, flat = new_model().to(device), torch.zeros(9, device=device)
    for name, view in {"tail": flat[3:], "head": flat[:6], "middle": flat[7:8]}.items():
        model.register_buffer(name, view)
    torch.save({key: torch.rand(x.shape) for key, x in model.state_dict().items()}, path)
    assert_loads_plainly(model, path)


def test_keys_that_do_not_fit_are_returned_if_not_strict(device, path):
    state = new_model().state_dict()
    del state["3.bias"], state["1.num_batches_tracked"]
    state.update({"3.other": torch.ones(1), "passing": torch.ones(2), "more.x": 5})
    torch.save(state, path)
    assert_loads_plainly(new_model().to(device), path, strict=False)


def test_what_load_state_dict_forgives_is_forgiven(device, path):
    state = snapshot(new_model()) | {"none.x": torch.ones(1), "scalar": torch.ones(1)}
    del state["1.num_batches_tracked"]
    torch.save(state, path)
    model = new_model()
    model.add_module("none", None)
    model.register_buffer("scalar", torch.tensor(0.0))
    assert_loads_plainly(model.to(device), path)


@pytest.mark.parametrize("hooked", [None, "3", ""])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state.pop("3.bias"), r'Missing key.*"3\.bias"'),
        (lambda state: state.pop("1.num_batches_tracked"), "Missing key.*num_batches"),
        (lambda state: state.update(more=torch.ones(1)), r'Unexpected key.*"more"'),
        (lambda state: state.update({"3.bias": torch.ones(6)}), r"size mismatch for 3\.bias"),
        (lambda state: state.update({"0.weight": torch.ones(6)}), r"size mismatch for 0\.weight"),
        (lambda state: state.update({"3.bias": 1}), r"3\.bias"),
    ],
)
def test_a_misfit_is_named_and_the_model_is_unchanged(device, path, change, cause, hooked):
    saved, model = (new_model().extend([Counting()] if hooked is None else []) for _ in "ab")
    change(state := saved.state_dict())
    torch.save(state, path)
    if hooked is not None:
        model.get_submodule(hooked).register_load_state_dict_pre_hook(lambda *_: None)
    before = snapshot(model.to(device))
    with pytest.raises(RuntimeError, match=cause):
        load_into(model, path)
    assert_same(snapshot(model), before)


def test_a_renamed_key_of_the_wrong_shape_changes_nothing_even_if_not_strict(device, path):
    state = nn.Linear(2, 2).state_dict()
    state.update(weight_g=torch.ones(2, 1), weight_v=state.pop("weight").repeat(1, 2))
    torch.save(state, path)
    model = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)).to(device)
    before = snapshot(model)
    with pytest.raises(RuntimeError, match="size mismatch"):
        load_into(model, path, strict=False)
    assert_same(snapshot(model), before)


def test_a_batch_norm_that_has_stopped_counting_needs_its_counter(path):
    model = nn.BatchNorm1d(2)
    torch.save({key: x for key, x in model.state_dict().items() if x.ndim}, path)
    model.track_running_stats = False
    with pytest.raises(RuntimeError, match=r"(?s)unchanged.*num_batches_tracked"):
        load_into(model, path)


def test_a_misfit_is_named_whatever_the_type_of_its_key(path):
    torch.save({7: torch.ones(2)}, path)
    with pytest.raises(RuntimeError, match="size mismatch for 7"):
        load_into({7: torch.ones(3)}, path)


def test_hooks_run_once_and_see_what_they_see_plainly(device, path, filled):
    def rename(module, state, prefix, *_):
        module.seen.append(module.weight.detach().clone())
        module.seen.append(state[prefix + "old"])
        state[prefix + "weight"] = state.pop(prefix + "old") * 2

    def after(module, _keys):
        module.seen.append(module.bias.detach().clone())
        module.bias.data.add_(1)

    model, state = new_model().to(device), new_model().state_dict()
    model[3].register_load_state_dict_pre_hook(rename)
    model[2].register_load_state_dict_post_hook(after)
    model[3].seen = model[2].seen = []
    state["3.old"] = state.pop("3.weight")
    torch.save(state, path)
    plain = copy.deepcopy(model)
    plain[3]._load_state_dict_pre_hooks.clear()
    plain[3].register_load_state_dict_pre_hook(rename)
    plain.load_state_dict(state)
    load_into(model, path)
    path.write_bytes(bytes(path.stat().st_size))
    assert_same([snapshot(model), model[3].seen], [snapshot(plain), plain[3].seen])
    assert model[0].bias.data_ptr() in filled
    assert model[3].weight.data_ptr() not in filled


class Halving(nn.Linear):
    def _load_from_state_dict(self, *args):
        super()._load_from_state_dict(*args)
        self.weight.data /= 2


class Negating(nn.Sequential):
    def load_state_dict(self, state, strict=True):
        return super().load_state_dict({key: -x for key, x in state.items()}, strict)


class Rebuilding(nn.Sequential):
    def get_extra_state(self):
        return None

    def set_extra_state(self, _state):
        self[0].reset_parameters()
        self[1] = nn.Linear(2, 2, device=self[0].weight.device)


class Doubling(torch.Tensor):
    def copy_(self, other):
        return super().copy_(other * 2)


def with_a_subclass():
    model = nn.Linear(2, 2)
    model.register_buffer("odd", torch.rand(2).as_subclass(Doubling))
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(Halving(2, 2), nn.Linear(2, 2)),
        lambda: Negating(nn.Linear(2, 2)),
        lambda: nn.Sequential(nn.Linear(2, 2), Counting()),
        lambda: Rebuilding(nn.Linear(2, 2), nn.Linear(2, 2), Counting()),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
        with_a_subclass,
    ],
)
def test_a_models_own_code_is_respected(device, path, make):
    state = make().state_dict()
    state.update({k: x.as_subclass(torch.Tensor) for k, x in state.items() if torch.is_tensor(x)})
    torch.save(state, path)
    plain, model = make().to(device), make().to(device)
    plain.load_state_dict(state)
    load_into(model, path)
    path.write_bytes(bytes(path.stat().st_size))
    assert_same(dict(model.state_dict()), dict(plain.state_dict()))


@pytest.mark.parametrize("name", ["load_state_dict", "_load_from_state_dict"])
def test_a_patch_of_every_modules_loading_is_respected(path, monkeypatch, name):
    def negating(self, state, *args, **options):
        return stock(self, {key: -x for key, x in state.items()}, *args, **options)

    stock = getattr(nn.Module, name)
    monkeypatch.setattr(nn.Module, name, negating)
    torch.save(nn.Linear(2, 2).state_dict(), path)
    assert_loads_plainly(nn.Linear(2, 2), path)


def test_extra_state_keeps_the_fast_route(device, path, filled):
    torch.save(Counting().state_dict(), path)
    assert_loads_plainly(Counting().to(device), path)
    assert len(filled) == 2


def test_a_submodule_that_extra_state_adds_keeps_nothing_of_the_file(path):
    class Growing(nn.Module):
        def get_extra_state(self):
            return None

        def set_extra_state(self, _state):
            self.inner = Counting()

    saved = Growing()
    saved.set_extra_state(None)
    torch.save(saved.state_dict(), path)
    assert_loads_plainly(Growing(), path, strict=False)


def test_a_lazy_module_takes_its_shapes_from_the_file(path):
    saved, model = nn.Linear(3, 2), nn.LazyLinear(2)
    torch.save(saved.state_dict(), path)
    load_into(model, path)
    assert_same(snapshot(model), snapshot(saved))


@pytest.mark.parametrize("form", ["file object", "sparse", "legacy"])
def test_other_forms_take_the_plain_route(device, path, filled, form):
    state = new_model().state_dict()
    more = {"more": torch.eye(2).to_sparse()} if form == "sparse" else {}
    torch.save(state | more, path, _use_new_zipfile_serialization=form != "legacy")
    model, f = new_model().to(device), io.BytesIO(path.read_bytes()) if form[0] == "f" else path
    assert load_into(model, f, strict=False, weights_only=False) == ([], list(more))
    assert_same(snapshot(model.cpu()), dict(state))
    assert filled == []


@pytest.mark.parametrize(
    "name",
    [
        *("_load_from_state_dict", "_EXTRA_STATE_KEY_SUFFIX", "_parameters", "_buffers"),
        *("_non_persistent_buffers_set", "_modules", "_load_state_dict_pre_hooks"),
        *("_load_state_dict_post_hooks", "_metadata", "_load"),
    ],
)
def test_without_a_private_name(path, take_away, name):
    torch.save(new_model().state_dict(), path)
    take_away(name)
    assert_loads_plainly(new_model(), path)


def test_a_mapping_is_filled_as_a_model_is(device, path):
    state, model = new_model().state_dict(), new_model().to(device)
    torch.save({key: x for key, x in state.items() if key != "0.weight"} | {"more": 1}, path)
    target = model.state_dict(keep_vars=True) | {"less": torch.ones(1)}
    with pytest.raises(RuntimeError, match=r'(?s)"less".*"more"'):
        load_into(target, path)
    result = load_into(target, path, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["less"], ["more"])
    assert_same(snapshot(model.cpu()), dict(state))


@pytest.mark.parametrize(("target", "cause"), [([], "got list"), ({"a": 1}, r"target\['a'\]")])
def test_a_bad_target_is_refused(path, target, cause):
    with pytest.raises(TypeError, match=cause):
        load_into(target, path)


@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_that_lightning_wrote(device, path, filled):
    trainer = library("lightning").Trainer(accelerator="cpu", max_epochs=1, **QUIET)

    class Model(recorder_class()):
        def __init__(self, width=3):
            super().__init__()
            self.save_hyperparameters()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])]

    trained, model = Model(), Model().to(device)
    trainer.fit(trained, shuffled())
    trainer.save_checkpoint(path)
    assert load_into(model, path) == ([], [])
    assert model.weight.item() == trained.weight.item() != 1
    assert filled == [model.weight.data_ptr()]


def test_memory_does_not_grow_with_the_model(device, tmp_path):
    script = f"""
        import safetensors.torch
        from mtc_loader.bench.costs import resident_mib
        count = 6 if device == "cpu" else 20
        path, weight = "{tmp_path}/model.safetensors", torch.rand(8 * MIB)
        safetensors.torch.save_file({{str(k): weight + k + 1 for k in range(count)}}, path)
        dtypes = [torch.float32, torch.float64]
        model = {{str(k): weight.to(device, dtypes[k % 2], copy=True) for k in range(count)}}
        start_copy([weight] * 4, device).get()[0].double()
        gpu = torch.cuda if device != "cpu" else None
        before = gpu and (gpu.reset_peak_memory_stats() or gpu.memory_allocated())
        peak, resting, done = [0], resident_mib(), threading.Event()
        def watch():
            while not done.wait(0.001):
                peak[0] = max(peak[0], resident_mib())
        threading.Thread(target=watch).start()
        load_into(model, path)
        done.set()
        assert peak[0] - resting < 80, peak[0] - resting
        assert not gpu or gpu.max_memory_allocated() - before <= 256 * MIB
        assert all(x.cpu().float().equal(weight + int(k) + 1) for k, x in model.items())
    """
    run_script(script, device)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_it_follows_the_work_that_is_queued(path, dtype):
    torch.save({"x": torch.zeros(MIB)}, path)
    target = torch.ones(MIB, dtype=dtype, device="cuda")
    load_into({"x": target.clone()}, path)
    stall()
    seen = target.clone()
    target.fill_(2)
    load_into({"x": target}, path)
    assert (seen.eq(1).all(), target.eq(0).all()) == (True, True)


@pytest.mark.gpu
def test_a_model_on_the_cpu_and_the_gpu(path):
    torch.save(new_model().state_dict(), path)
    model = new_model()
    model[3].cuda()
    assert_loads_plainly(model, path)


class WithSettings(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.parameters = {"rate": 0.1}


class WithGroups(nn.Linear):
    def parameters(self, group):
        return [getattr(self, group)]


class WithOwnNames(nn.Linear):
    def named_parameters(self):
        return [("weight", self.weight)]


@pytest.mark.parametrize("cls", [WithSettings, WithGroups, WithOwnNames])
def test_a_module_may_have_its_own_idea_of_parameters(device, path, cls):
    saved = nn.Linear(3, 2).state_dict()
    torch.save(saved, path)
    plain, model = cls(3, 2).to(device), cls(3, 2).to(device)
    plain.load_state_dict(saved)
    load_into(model, path)
    assert_same(snapshot(model), snapshot(plain))
