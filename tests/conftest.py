from contextlib import ExitStack

import hypothesis
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import modflow
from tests.helpers import torchvision_model, weightless

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# The files that `pytest -m quick` runs. Together they must take under a minute.
QUICK = {
    *("tracer", "flows", "python", "names", "untouched", "inputs", "source_lines", "record"),
    *("special_layers", "passes", "structure", "questions", "answers", "costs", "text", "formats"),
}


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        help="make models and tensors on this device, such as cuda, and fake no GPU",
    )


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.stem.removeprefix("test_") in QUICK:
            item.add_marker("quick")


def pytest_configure(config):
    if device := config.getoption("--device"):
        try:
            torch.ones(1, device=device).item()
        except (AssertionError, RuntimeError) as error:
            raise pytest.UsageError(f"torch cannot compute on --device {device}: {error}") from None
        torch.set_default_device(device)
        torch.backends.cudnn.allow_tf32 = False  # The tests compare at the precision of float32.


@pytest.fixture(autouse=True)
def _cpu_if_marked(request):
    device = request.config.getoption("--device")
    is_switched = device and request.node.get_closest_marker("on_cpu")
    if is_switched:
        torch.set_default_device(None)
    yield
    if is_switched:
        torch.set_default_device(device)


@pytest.fixture
def gpus(request):
    """A function that gives a number of CUDA devices: real ones under `--device cuda`, or fakes.

    Fake tensors have no values, but their ops raise if devices are mixed. Where torch cannot fake
    CUDA, they are on the device type "lazy".
    """
    wants_real = (request.config.getoption("--device") or "").startswith("cuda")

    def devices(count):
        kind = "cuda"
        if 0 < torch.cuda.device_count() < count:
            pytest.skip("with a GPU present, torch cannot fake another")
        if not wants_real:
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            try:
                nn.Linear(1, 1, device="cuda:0")
            except RuntimeError:  # An old torch without CUDA cannot even fake it.
                kind = "lazy"
        return [torch.device(kind, index) for index in range(count)]

    with ExitStack() as stack:
        yield devices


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
