import hypothesis
import pytest
import torch

import modflow
from tests.helpers import torchvision_model, weightless

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _same_start(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.delenv("COLUMNS", raising=False)


@pytest.fixture(scope="session")
def resnet18():
    return torchvision_model("resnet18")


@pytest.fixture(scope="session")
def resnet(resnet18):
    return modflow.layer_graph(resnet18, (1, 3, 224, 224))


@pytest.fixture(scope="session")
def llama():
    model = weightless(
        "LlamaForCausalLM",
        num_hidden_layers=80,
        hidden_size=8192,
        intermediate_size=28672,
        num_attention_heads=64,
        num_key_value_heads=8,
    )
    return modflow.layer_graph(model, (1, 128))


@pytest.fixture(scope="session")
def whisper():
    return modflow.layer_graph(weightless("WhisperForConditionalGeneration"))  # the tiny one
