"""A pruned transformers model gets a config that from_pretrained can load, or prune warns."""

import ast
import re
from fnmatch import fnmatch

import pytest
import torch
from torch import nn

import modflow
from benchmarks.pruning import reloaded
from modflow.editing.pruning import config_builds
from tests.helpers import Net, weightless

transformers = pytest.importorskip("transformers")

BLOCKS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TEXT = {**BLOCKS, "num_attention_heads": 4, "vocab_size": 64}
SETTINGS = {
    "LlamaForCausalLM": {**TEXT, "num_key_value_heads": 2},
    "Qwen2ForCausalLM": {**TEXT, "num_key_value_heads": 2},
    "GPT2LMHeadModel": {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 64},
    "BertForSequenceClassification": TEXT,
    "ViTForImageClassification": {**BLOCKS, "num_attention_heads": 4, "image_size": 32},
}
LLAMA, QWEN, GPT2, BERT, VIT = SETTINGS
MLP = r"gate_proj|c_fc|intermediate|fc1"
HEADS = r"q_proj|c_attn|query"
IDS = torch.arange(3, 9)[None]


def build(name, **settings):
    torch.manual_seed(0)
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**SETTINGS.get(name, {}) | settings, initializer_range=0.3))
    x = torch.randn(1, 3, 32, 32) if name == VIT else IDS
    return model.eval(), x, modflow.trace(model, input_data=x)


def halve(traced, pattern):
    plan = traced.pruning_plan(0.5)
    return {name: units for name, units in plan.items() if re.search(pattern, name)}


def assert_reloads(pruned, *args, **kwargs):
    torch.testing.assert_close(reloaded(pruned)(*args, **kwargs)[0], pruned(*args, **kwargs)[0])


@pytest.mark.parametrize(
    ("name", "pattern"),
    [(name, pattern) for name in SETTINGS for pattern in (".", MLP)]
    + [(LLAMA, HEADS), (QWEN, HEADS)],
)
def test_from_pretrained_gives_the_pruned_outputs(name, pattern):
    model, x, traced = build(name)
    keep, before, state = halve(traced, pattern), model.config.to_dict(), torch.get_rng_state()
    pruned = traced.prune(keep=keep)
    assert torch.equal(state, torch.get_rng_state())
    assert model.config.to_dict() == before != pruned.config.to_dict()
    assert_reloads(pruned, x)


def test_an_unset_field_is_set_only_if_needed():
    _, _, traced = build(GPT2)
    assert traced.prune(0.5).config.n_inner is None
    assert traced.prune(keep=halve(traced, MLP)).config.n_inner == 64


def test_fields_that_add_a_layer_if_they_differ():
    sizes = {"hidden_size": 32, "word_embed_proj_dim": 32, "ffn_dim": 48, "num_hidden_layers": 1}
    config = transformers.OPTConfig(**sizes, num_attention_heads=4, vocab_size=64)
    pruned = modflow.trace(transformers.OPTForCausalLM(config).eval(), input_data=IDS).prune(0.5)
    assert (pruned.config.hidden_size, pruned.config.word_embed_proj_dim) == (16, 16)
    assert_reloads(pruned, IDS)


def test_sub_configs():
    vision = {**BLOCKS, "num_attention_heads": 4, "image_size": 32, "patch_size": 16}
    config = transformers.CLIPConfig(text_config=TEXT, vision_config=vision, projection_dim=8)
    model = transformers.CLIPModel(config).eval()
    inputs = {"input_ids": IDS, "pixel_values": torch.randn(1, 3, 32, 32)}
    traced = modflow.trace(model, input_data=inputs)
    pruned = traced.prune(keep=halve(traced, "vision.*fc1"))
    assert pruned.config.vision_config.intermediate_size == 24
    assert pruned.config.text_config.intermediate_size == 48
    assert model.config.vision_config.intermediate_size == 48
    assert_reloads(pruned, **inputs)


def test_lists_of_sizes():
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
    model, x = transformers.ConvNextForImageClassification(config).eval(), torch.randn(1, 3, 16, 16)
    pruned = modflow.trace(model, input_data=x).prune(0.5)
    assert (list(pruned.config.hidden_sizes), list(config.hidden_sizes)) == ([4, 8], [8, 16])
    assert_reloads(pruned, x)


def test_a_hooked_model_in_a_wrapper():
    model, x, _ = build(LLAMA)
    seen = []
    model.model.norm.register_forward_hook(lambda module, args, y: seen.append(y.mean()))
    wrapper = Net(lambda self, x: self.inner(x).logits, "", inner=model.bfloat16())
    traced = modflow.trace(wrapper, input_data=x)
    count = len(seen)
    assert traced.prune(0.5).inner.config.hidden_size == 16
    assert len(seen) == count


def test_a_weightless_model():
    config = modflow.trace(weightless(LLAMA, num_hidden_layers=1), (1, 8)).prune(0.5).config
    assert (config.hidden_size, config.num_attention_heads, config.head_dim) == (2048, 16, 128)


def test_uneven_blocks_warn_and_reload_with_the_plan():
    model, x, traced = build(LLAMA)
    plan = halve(traced, r"0\.mlp")
    with pytest.warns(UserWarning, match=r"No config.*mlp.*shape.*keep=plan.*only=") as caught:
        pruned = traced.prune(keep=plan)
    assert caught[0].filename == __file__
    assert pruned.config.to_dict() == model.config.to_dict()
    with pytest.warns(UserWarning, match="No config"):
        fresh = modflow.trace(type(model)(model.config).eval(), input_data=x).prune(keep=plan)
    fresh.load_state_dict(pruned.state_dict())
    assert torch.equal(fresh(x).logits, pruned(x).logits)


def test_the_warning_names_groups_that_a_config_can_describe():
    _, x, traced = build(BERT)
    plan = halve(traced, f"{HEADS}|{MLP}")
    with pytest.warns(UserWarning, match="No config") as caught:
        traced.prune(keep=plan)
    (glob,) = ast.literal_eval(re.search(r"only=(\[.*\])", str(caught[0].message))[1])
    assert_reloads(traced.prune(keep={k: v for k, v in plan.items() if fnmatch(k, glob)}), x)


class ScaledConfig(transformers.PretrainedConfig):
    model_type = "scaled"

    def __init__(self, width=8, in_buffer=False, **others):
        super().__init__(**others)
        self.width, self.in_buffer = width, in_buffer


class Scaled(transformers.PreTrainedModel):
    config_class = ScaledConfig

    def __init__(self, config):
        super().__init__(config)
        self.a, self.b = nn.Linear(4, config.width), nn.Linear(config.width, 2)
        if config.in_buffer:
            self.register_buffer("scale", torch.tensor(config.width**0.5), persistent=False)
        else:
            self.scale = config.width**0.5

    def forward(self, x):
        return self.b(self.a(x) * self.scale)


@pytest.mark.parametrize(
    ("in_buffer", "reason"),
    [(False, "would get 2.0 in place of 2.8"), (True, "scale is not saved")],
)
def test_a_config_that_would_load_and_be_wrong_is_refused(in_buffer, reason):
    traced = modflow.trace(Scaled(ScaledConfig(in_buffer=in_buffer)), (1, 4))
    with pytest.warns(UserWarning, match=reason):
        assert traced.prune(0.5).config.width == 8


def test_reordering_builds_no_model(monkeypatch):
    model, _, traced = build(LLAMA)
    monkeypatch.delattr(config_builds, "_construct")
    pruned = traced.prune(keep={"model.layers.0.mlp.gate_proj": list(range(48))[::-1]})
    assert pruned.config.to_dict() == model.config.to_dict()


@pytest.mark.filterwarnings("ignore:No config")
@pytest.mark.parametrize("pattern", [".", MLP, HEADS, "wte"])
def test_conv1d_has_its_new_sizes(pattern):
    _, _, traced = build(GPT2)
    pruned = traced.prune(keep=halve(traced, pattern))
    layers = [each for each in pruned.modules() if type(each).__name__ == "Conv1D"]
    assert len(layers) == 8
    assert [(each.nx, each.nf) for each in layers] == [each.weight.shape for each in layers]
