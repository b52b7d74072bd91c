"""A quick sample of `python -m benchmarks.zoo`."""

import pytest

from benchmarks import zoo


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
    pytest.importorskip(name.partition(":")[0])
    problems, _ = zoo.check(name)
    assert problems == dict.fromkeys(zoo.CHECKS)
