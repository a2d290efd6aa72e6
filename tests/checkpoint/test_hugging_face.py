"""Models of Transformers and PEFT come out as their libraries' own loading gives them."""

import pytest
import torch
from support import assert_same, library
from torch import nn

from mtc_loader import load, load_into, save

transformers = library("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

TINY = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = TINY | {"num_key_value_heads": 2, "pad_token_id": 0}
EXPERTS = {"num_experts": 12, "moe_intermediate_size": 8, "num_experts_per_tok": 2}
# By its class, the arguments of a model's configuration.
MODELS = {
    "LlamaForCausalLM": TEXT | {"tie_word_embeddings": True},
    "GPTNeoXForCausalLM": TINY,
    "GPT2LMHeadModel": TINY,
    "Gemma3ForCausalLM": TEXT | {"head_dim": 8},
    "MixtralForCausalLM": TEXT | {"num_local_experts": 3},
    "Qwen3MoeForCausalLM": TEXT | EXPERTS,
    "BertForMaskedLM": TINY,
    "T5ForConditionalGeneration": {"vocab_size": 64, "d_model": 16, "d_ff": 8, "num_layers": 1},
    "ViTForImageClassification": TINY | {"image_size": 32},
}


def new(name, **changes):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**MODELS[name] | changes))


def tensors_of(model):
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    first_names = {}
    return {name: (x.detach().cpu(), first_names.setdefault(id(x), name)) for name, x in named}


def output_of(model):
    if model.main_input_name == "pixel_values":
        side = model.config.image_size
        inputs = {"pixel_values": torch.linspace(-1, 1, 3 * side * side).view(1, 3, side, side)}
    else:
        names = ["input_ids", *["decoder_input_ids"] * model.config.is_encoder_decoder]
        inputs = dict.fromkeys(names, torch.arange(3, 40)[None])
    with torch.no_grad():
        return model.eval()(**{key: x.to(model.device) for key, x in inputs.items()})[0]


def assert_loads_as_from_pretrained(cls, folder, device, start, strict=True, **options):
    expected = cls.from_pretrained(folder, **options).to(device)
    for weight in expected.parameters():  # Mapped ones lie unaligned, which changes how BLAS sums.
        weight.data = weight.data.clone()
    with torch.device("cpu" if start == "real" else "meta"):
        model = cls._from_config(expected.config, dtype=expected.dtype)
    if start == "emptied":
        for tensor in model.to_empty(device=device).buffers():
            tensor.fill_(7)
    draws = torch.get_rng_state()
    result = load_into(
        model.to(device) if start == "real" else model, folder, strict=strict, device=device
    )
    assert torch.equal(draws, torch.get_rng_state())
    assert result.missing_keys == []
    assert_same(tensors_of(model), tensors_of(expected))
    assert_same(output_of(model), output_of(expected))


@pytest.mark.parametrize("start", ["real", "meta", "emptied"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_loads_what_its_class_has_saved(device, tmp_path, name, start):
    (saved := new(name)).save_pretrained(tmp_path, max_shard_size="20KB")
    assert_loads_as_from_pretrained(type(saved), tmp_path, device, start)


def test_a_base_model_and_a_model_with_a_head_take_each_others_files(device, tmp_path):
    new("LlamaForCausalLM", tie_word_embeddings=False).save_pretrained(tmp_path / "head")
    new("LlamaForCausalLM").model.save_pretrained(tmp_path / "base")
    assert_loads_as_from_pretrained(
        transformers.LlamaModel, tmp_path / "head", device, "meta", False
    )
    assert_loads_as_from_pretrained(
        transformers.LlamaForCausalLM, tmp_path / "base", device, "meta"
    )


def test_old_names_stale_keys_and_a_tie_that_the_file_breaks(device, tmp_path):
    new("BertForMaskedLM").save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    state = {
        key.replace("LayerNorm.weight", "LayerNorm.gamma"): x
        for key, x in load(path, "cpu").items()
    }
    state["bert.embeddings.position_ids"] = torch.zeros(1, 512).long()
    state["cls.predictions.decoder.weight"] = torch.rand(64, 32)
    save(state, path).get()
    assert_loads_as_from_pretrained(transformers.BertForMaskedLM, tmp_path, device, "meta")


def emptied(make):
    with torch.device("meta"):
        model = make()
    for tensor in (*model.to_empty(device="cpu").parameters(), *model.buffers()):
        tensor.detach().fill_(7)
    return model


@pytest.mark.parametrize("start", ["meta", "emptied"])
@pytest.mark.parametrize("around", ["a module", "peft"])
def test_a_model_inside_another_gets_its_buffers_and_its_ties(tmp_path, around, start):
    def make():
        if around == "peft":
            return library("peft").get_peft_model(new("LlamaForCausalLM"), adapters()["lora"])
        return nn.ModuleDict({"backbone": new("LlamaForCausalLM"), "head": nn.Linear(2, 2)})

    torch.save((saved := make()).state_dict(), tmp_path / "whole.pt")
    with torch.device("meta"):
        model = make() if start == "meta" else emptied(make)
    assert load_into(model, tmp_path / "whole.pt", device="cpu") == ([], [])
    assert_same(tensors_of(model), tensors_of(saved))


def test_an_emptied_model_gets_the_weights_that_its_class_never_saves(tmp_path):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "max_position_embeddings": 50}
    tokens = {"vocab_size": 64, "pad_token_id": 0, "decoder_start_token_id": 0}
    transformers.MarianMTModel(transformers.MarianConfig(**sizes, **tokens)).save_pretrained(
        tmp_path
    )
    expected = transformers.MarianMTModel.from_pretrained(tmp_path)
    load_into(model := emptied(lambda: type(expected)(expected.config)), tmp_path)
    assert_same(tensors_of(model), tensors_of(expected))


def test_any_one_name_of_a_tied_weight_suffices(tmp_path):
    saved = new("T5ForConditionalGeneration")
    library("safetensors.torch").save_model(saved, tmp_path / "model.safetensors")
    load_into(model := emptied(lambda: new("T5ForConditionalGeneration")), tmp_path)
    assert_same(tensors_of(model), tensors_of(saved))


@pytest.mark.parametrize("is_moved", [False, True])
def test_a_running_model_gives_the_same_logits_after_loading_its_own_weights(tmp_path, is_moved):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = new("LlamaForCausalLM", max_position_embeddings=8, rope_parameters=rope)
    before = output_of(model.double() if is_moved else model)
    model.save_pretrained(tmp_path)
    load_into(model, tmp_path)
    assert_same(output_of(model), before)


def test_a_buffer_and_a_head_of_the_users_stay(tmp_path):
    (model := new("LlamaForCausalLM")).save_pretrained(tmp_path)
    scaled = model.model.rotary_emb.inv_freq.div_(4).clone()
    model.lm_head = nn.Linear(32, 64, bias=False)
    head = model.lm_head.weight
    assert load_into(model, tmp_path, strict=False).missing_keys == ["lm_head.weight"]
    assert model.lm_head.weight is head
    assert_same(model.model.rotary_emb.inv_freq, scaled)


def test_modules_that_the_library_keeps_in_float32(device, tmp_path):
    (saved := new("T5ForConditionalGeneration")).save_pretrained(tmp_path)
    assert_loads_as_from_pretrained(type(saved), tmp_path, device, "meta", dtype=torch.float16)


def test_a_mixture_inside_wrappers_in_another_dtype(device, tmp_path):
    (saved := new("MixtralForCausalLM")).save_pretrained(tmp_path)
    model = new("MixtralForCausalLM").to(device, torch.bfloat16)
    model.model.layers[1] = torch.compile(layer := model.model.layers[1])
    assert load_into(torch.compile(model), tmp_path) == ([], [])
    model.model.layers[1] = layer
    assert_same(dict(model.cpu().state_dict()), dict(saved.bfloat16().state_dict()))


def test_a_missing_expert_is_named_and_nothing_changes(tmp_path):
    new("MixtralForCausalLM").save_pretrained(tmp_path)
    model = new("MixtralForCausalLM")
    before = tensors_of(model)["lm_head.weight"][0].clone()
    with pytest.raises(RuntimeError, match="experts"):
        load_into(
            model, tmp_path, strict=False, rename=lambda x: None if "experts.1.w1" in x else x
        )
    assert torch.equal(model.lm_head.weight, before)


@pytest.mark.parametrize(
    "name",
    [
        "rename_source_key",
        "_adjust_missing_and_unexpected_keys",
        "_get_dtype_plan",
        "get_expanded_tied_weights_keys",
    ],
)
def test_without_a_name_of_the_librarys_a_simple_model_still_loads(tmp_path, take_away, name):
    new("LlamaForCausalLM").model.save_pretrained(tmp_path)
    take_away(name)
    assert_loads_as_from_pretrained(transformers.LlamaForCausalLM, tmp_path, "cpu", "meta")


@pytest.mark.parametrize(
    ("repository", "name"),
    [
        ("distilbert/distilgpt2", "GPT2LMHeadModel"),
        ("google-t5/t5-small", "T5ForConditionalGeneration"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "LlamaForCausalLM"),
        ("google/vit-base-patch16-224", "ViTForImageClassification"),
    ],
)
def test_a_published_model(repository, name):
    hub = library("huggingface_hub")
    try:
        files = [hub.hf_hub_download(repository, x) for x in ("config.json", "model.safetensors")]
    except Exception as error:
        pytest.skip(f"{repository} cannot be downloaded: {type(error).__name__}")
    folder = files[0].removesuffix("config.json")
    assert_loads_as_from_pretrained(getattr(transformers, name), folder, "cpu", "meta")


def adapters():
    peft = library("peft")
    lora = {"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    return {
        "lora": peft.LoraConfig(**lora),
        "dora and a head": peft.LoraConfig(**lora, use_dora=True, modules_to_save=["norm"]),
        "ia3": peft.IA3Config(
            target_modules=["k_proj"], feedforward_modules=[], init_ia3_weights=False
        ),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }


def adapted(kind, seed, name="default"):
    torch.manual_seed(0)
    base = new("LlamaForCausalLM")
    torch.manual_seed(seed)
    model = library("peft").get_peft_model(base, adapters()[kind], adapter_name=name)
    for weight in (x for x in model.parameters() if x.requires_grad):
        nn.init.normal_(weight)
    return model


@pytest.mark.parametrize("kind", ["lora", "dora and a head", "ia3", "prompt"])
def test_an_adapters_folder_fills_the_adapter(device, tmp_path, kind):
    adapted(kind, 1).save_pretrained(tmp_path)
    model, expected = (adapted(kind, 2, "other").to(device) for _ in range(2))
    expected.load_adapter(tmp_path, "other", is_trainable=kind != "prompt")
    assert load_into(model, tmp_path) == ([], [])
    assert_same(dict(model.state_dict()), dict(expected.state_dict()))
    assert "load_state_dict" not in vars(model)


def test_an_adapter_that_does_not_fit_is_refused_and_a_whole_state_still_loads(tmp_path):
    (saved := adapted("lora", 1)).save_pretrained(tmp_path)
    model = adapted("lora", 2)

    def rename(key):
        return key.replace("v_proj", "o_proj")

    with pytest.raises(RuntimeError, match=r"(?s)Missing.*v_proj\.lora_A.*Unexpected.*o_proj"):
        load_into(model, tmp_path, rename=rename)
    assert_same(dict(model.state_dict()), dict(adapted("lora", 2).state_dict()))
    assert len(load_into(model, tmp_path, rename=rename, strict=False).missing_keys) == 4
    torch.save(saved.state_dict(), tmp_path / "whole.pt")
    assert load_into(model, tmp_path / "whole.pt") == ([], [])
    assert_same(dict(model.state_dict()), dict(saved.state_dict()))


def test_a_prompt_of_another_length_or_with_a_strange_key_is_refused(tmp_path):
    adapted("prompt", 1).save_pretrained(tmp_path)
    state, path = load(tmp_path, "cpu"), tmp_path / "adapter_model.safetensors"
    model = adapted("prompt", 2)
    for change, cause in (("junk", "Unexpected.*junk"), ("prompt_embeddings", "size mismatch")):
        save(state | {change: torch.ones(4, 32)}, path).get()
        with pytest.raises(RuntimeError, match=cause):
            load_into(model, tmp_path)
        assert_same(dict(model.state_dict()), dict(adapted("prompt", 2).state_dict()))
