"""A quick sample of `python -m benchmarks.zoo` and `python -m benchmarks.answers`."""

import pytest

from benchmarks import answers, zoo


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        "torchvision:mobilenet_v3_small",
        "torchvision:swin_t",
        "torchvision:fasterrcnn_mobilenet_v3_large_320_fpn",
        "timm:test_convnext",
        "timm:test_vit",
        "timm:test_nfnet",
        "transformers:bert",
        "transformers:llama",
        "transformers:t5",
        "transformers:whisper",
        "transformers:mixtral",
        "transformers:mamba",
    ],
)
def test_a_public_architecture(name):
    library = pytest.importorskip(name.partition(":")[0])
    problems, _ = zoo.check(name)
    if name.endswith(("llama", "mixtral")) and library.__version__.startswith("4."):
        assert "cannot be replayed" in problems["replays"]  # it builds its mask with `vmap`
        problems["replays"] = None
    assert problems == dict.fromkeys(zoo.CHECKS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "tried"),
    [
        ("torchvision:mobilenet_v3_small", "chains"),
        ("timm:test_vit", "fanouts"),
        ("transformers:qwen3", "fanouts"),
        ("transformers:t5", "freezing"),
    ],
)
def test_acting_on_the_answers(name, tried):
    pytest.importorskip(name.partition(":")[0])
    results = answers.check(name)
    assert all(type(count) is int for count in results.values()), results
    assert all(results[check] for check in (tried, "costs", "mutations", "gradients"))
