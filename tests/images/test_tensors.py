"""A deferred tensor behaves as the real one does, whatever is done with it."""

import copy
import gc
import io
import pickle
import random
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from photos import arrives_alike, assorted, by_pillow, classic, jpeg, tv_tensors, v1, v2
from support import assert_same, by_to, run_script, send_counting

from mtc_loader import Pad, defer, open_image, start_copy
from mtc_loader._images import tensor as tensor_module


def through_a_file(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def written(tensor, index, value):
    tensor[index] = value
    return tensor


def through_an_alias(tensor):
    alias, earlier = tensor.as_subclass(torch.Tensor), tensor.clone()
    stacked = torch.stack([tensor, tensor])
    alias.mul_(2)
    alias[0].zero_()
    tensor.add_(1)
    return tensor, alias, earlier, stacked


USES = {
    "tensor": torch.tensor,
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float64),
    "as_subclass": lambda x: x.as_subclass(tv_tensors.Mask),
    "wrap": lambda x: tv_tensors.wrap(torch.ones(3, 2, 2), like=x),
    "storage": lambda x: torch.tensor(x.untyped_storage().tolist()),
    "typed storage": lambda x: x._typed_storage().tolist(),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "queue": lambda x: pickle.loads(ForkingPickler.dumps(x)),
    "save": through_a_file,
    "copy": lambda x: (copy.copy(x), copy.deepcopy(x)),
    "numpy": lambda x: (x.numpy(), np.asarray(x), x.tolist()),
    "dlpack": torch.from_dlpack,
    "repr": repr,
    "facts": lambda x: (
        x.shape,
        x.stride(),
        len(x),
        x.dtype,
        x.device,
        x.is_contiguous(),
        x.nbytes,
    ),
    "mixup": lambda x: 0.3 * x + 0.7 * x.flip(2),
    "alpha": lambda x: x.add(torch.tensor(0.1), alpha=0.3),
    "by column": lambda x: x * torch.arange(x.shape[2]),
    "three columns": lambda x: x[..., :3].clone() * torch.tensor([1, 2, 3]),
    "to bytes": lambda x: (x * 300.0).to(torch.uint8),
    "cat": lambda x: (torch.cat([x, x]), torch.stack([x, x], 1)),
    "out": lambda x: torch.stack([x, x], out=torch.empty(0, dtype=x.dtype)),
    "as out": lambda x: (torch.add(torch.ones_like(x), 1, out=x), x),
    "reshaped in place": lambda x: (x.unsqueeze_(0), x.shape, x.ndim),
    "gradient": lambda x: torch.autograd.grad(
        x.double().requires_grad_().sum() * (w := torch.ones((), requires_grad=True)), w
    ),
    "rectangle": lambda x: written(x, np.s_[:, -9:99, 2:4], torch.arange(2)) * 2,
    "empty rectangle": lambda x: written(x, np.s_[..., 5:2, :], 1),
    "steps": lambda x: written(x, np.s_[:, ::2, :], 1),
    "mask": lambda x: written(x, x > 0.5, 0),
    "alias": through_an_alias,
    "convolution": lambda x: torch.conv2d(x.float(), torch.ones(1, 3, 1, 1)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("convert", [v1.ToTensor(), v2.ToImage()], ids=["ToTensor", "ToImage"])
@pytest.mark.parametrize("use", USES)
def test_any_use_gets_the_real_values(engine, use, convert):
    plain = USES[use](convert(by_pillow(jpeg(12, 10))))
    ours = USES[use](defer(convert)(open_image(jpeg(12, 10))))
    made, _ = send_counting(ours, engine, convert_numpy=False)
    assert_same(made, send_counting(plain, engine, convert_numpy=False)[0])


@pytest.mark.gpu
def test_pinning_and_to_get_the_real_values():
    plain = v1.ToTensor()(by_pillow(jpeg()))
    pinned, moved = (
        use(defer(v1.ToTensor())(open_image(jpeg())))
        for use in (lambda x: x.pin_memory(), lambda x: x.to("cuda"))
    )
    assert pinned.is_pinned()
    assert_same([pinned, moved], [plain, plain.cuda()])


def test_a_stack_may_mix_deferred_and_computed_samples(engine):
    def collate(samples):
        samples[0].sum()
        return torch.stack([*samples, torch.full((3, 24, 24), 7.0)])

    assert arrives_alike(classic(), assorted(4), engine, collate=collate).deferred_images == 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("convert", [v1.ToTensor(), v2.ToImage()], ids=["ToTensor", "ToImage"])
def test_compiled_code_gets_the_real_values(engine, convert):
    to_float = torch.compile(v2.ToDtype(torch.float64, scale=True), backend="eager")
    double = torch.compile(lambda x: x * 2, backend="eager")
    arrives_alike(lambda x: [to_float(convert(x)), double(convert(x))], assorted(2), engine)


def test_code_that_takes_the_address_behind_torchs_back_gets_an_error():
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(defer(v1.ToTensor())(open_image(jpeg())))


def test_arithmetic_with_random_numbers_does_not_fill_the_memory():
    def jitter(image):
        return v1.ToTensor()(image).add(random.randrange(40)).mul(random.randrange(40))

    image = open_image(jpeg())
    for _ in range(3000):
        defer(jitter)(image)
    assert sum(type(x).__name__ == "Table" for x in gc.get_objects()) < 1100


def test_a_stack_of_different_sizes_raises_torchs_error():
    with pytest.raises(RuntimeError, match="equal size"):
        torch.stack([defer(v1.ToTensor())(open_image(x)) for x in assorted(2)])


def test_start_copy_takes_them_with_any_option(engine):
    crop = v2.Compose([v2.CenterCrop(20), v2.ToImage()])

    def batch(opener, transform):
        images = [transform(opener(x)) for x in assorted(3)]
        return {
            "all": torch.stack(images),
            "one": images[0],
            "pad": Pad(images),
            "text": Pad([torch.ones(2)]),
        }

    for options in (
        {"dtype": {torch.uint8: torch.bfloat16}},
        {"contiguous": True},
        {"exclude": ["text"], "pack_cpu_tensors": False},
        {"independent_outputs": False, "min_packed_alignment_bytes": 1},
        {"use_pinned_staging": False},
    ):
        ours = start_copy(batch(open_image, defer(crop)), engine, **options).get()
        plain = start_copy(batch(by_pillow, crop), engine, **options).get()
        for each in (ours, plain):
            each["pad"], each["text"] = vars(each["pad"]), None
        assert_same(ours, plain)
    out = torch.zeros(3, 3, 20, 20, device=engine)
    start_copy(batch(open_image, defer(crop))["all"], engine, out=out).get()
    assert_same(out, by_to(batch(by_pillow, crop)["all"].float(), engine))


def test_a_pads_value_must_fit_as_it_must_for_real_tensors(engine):
    image = defer(v1.PILToTensor())(open_image(jpeg()))
    with pytest.raises(ValueError, match=r"does not fit torch\.int8"):
        start_copy(Pad([image], 200), engine, dtype={torch.uint8: torch.int8}).get()
    with pytest.raises(ValueError, match=r"does not fit torch\.uint8"):
        start_copy(Pad([image], -1), engine).get()


def test_the_default_dtype_is_the_conversions(engine):
    arrives_alike(classic(), assorted(2), engine)
    torch.set_default_dtype(torch.float64)
    try:
        assert arrives_alike(classic(), assorted(2), engine).deferred_images == 2
    finally:
        torch.set_default_dtype(torch.float32)


def test_without_torchs_wrapper_subclasses_the_tensors_are_real(engine, take_away, monkeypatch):
    take_away("_make_wrapper_subclass")
    monkeypatch.setattr(tensor_module, "_maker_for", tensor_module._maker_for.__wrapped__)
    assert arrives_alike(classic(), assorted(2), engine).deferred_images == 0


def test_the_wrapper_pickles_and_shares_the_transforms_attributes():
    wrapper = pickle.loads(pickle.dumps(defer(classic())))
    wrapper.transforms = wrapper.transforms[:1]
    assert wrapper(open_image(jpeg())).size == (24, 24)
    assert b"_images" not in pickle.dumps((wrapper, open_image))
    with pytest.raises(TypeError, match="must be callable"):
        defer(None)


def test_importing_the_package_imports_neither_pillow_nor_torchvision():
    run_script("assert not {'PIL', 'torchvision'} & set(sys.modules)")
