"""The settings of an `hf:` model's config that its constructor does not apply."""

import json

import pytest
import torch

import modflow
from modflow.cli.main import main

transformers = pytest.importorskip("transformers")

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = {"model_type": "llama", "vocab_size": 50, **SIZES}
LLAMA = {"architectures": ["LlamaForCausalLM"], **TEXT}


def llava(text=(), vision=(), **outer):
    tower = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **SIZES}
    parts = {"text_config": TEXT | dict(text), "vision_config": tower | dict(vision)}
    kind = {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"]}
    return kind | parts | {"image_token_index": 40} | outer


@pytest.fixture
def show(tmp_path):
    def totals(config, *flags, status=0):
        (tmp_path / "config.json").write_text(json.dumps(config))
        saved = tmp_path / "net.json"
        assert main(["show", f"hf:{tmp_path}", "-o", str(saved), *flags]) == status
        assert torch.get_default_dtype() is torch.float32
        return None if status else modflow.load(saved).graph

    return totals


@pytest.mark.parametrize(
    ("config", "flags", "size"),
    [
        (LLAMA, [], 4),
        (LLAMA | {"dtype": "bfloat16"}, [], 2),
        (LLAMA | {"torch_dtype": "float16"}, [], 2),
        (TEXT | {"dtype": "float16"}, [], 2),
        (LLAMA | {"dtype": "bfloat16"}, ["-a", "dtype=float64"], 8),
        (LLAMA | {"dtype": "bfloat16"}, ["-a", "torch_dtype=float64"], 8),
        (llava(dtype="bfloat16", vision={"dtype": "float32"}), [], 2),
        (llava(text={"torch_dtype": "float16"}), [], 2),
    ],
)
def test_weights_have_the_configs_dtype(show, config, flags, size):
    totals = show(config, *flags)
    assert totals["weight_bytes"] == size * totals["params"] and not totals["notes"]


@pytest.mark.parametrize(
    ("config", "told"),
    [
        (
            LLAMA | {"quantization_config": {"quant_method": "awq", "bits": 4}},
            "config (awq) is not",
        ),
        (llava(text={"quantization_config": {"load_in_4bit": True}}), "quantization_config"),
        (LLAMA | {"dtype": "float8_e4m3fn"}, "those of float32"),
    ],
)
def test_what_is_not_applied_gets_a_note(show, config, told):
    (note,) = show(config)["notes"]
    assert told in note


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
@pytest.mark.parametrize(
    ("outer", "setting"),
    [
        (LLAMA, "flash_attention_2"),
        (llava(), "flash_attention_3"),
        (llava(), {"vision_config": "flash_attention_2"}),
    ],
)
def test_flash_attention_is_replaced(show, tmp_path, key, outer, setting):
    totals = show(outer | {key: setting})
    # Each version of transformers reads only one of the two keys from a file.
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    kernel = getattr(config, "vision_config", config)._attn_implementation
    assert [note.split()[-1] for note in totals["notes"]] == ([kernel] if kernel else [])
    assert totals["macs"] == show(outer)["macs"]


def test_a_mistyped_dtype(show, capsys):
    show(LLAMA, "-a", "dtype=bf16", status=2)
    assert "bf16" in capsys.readouterr().err
