"""Receptive fields, beside the extent of autograd's gradient on a large input."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import modflow
from benchmarks.positions import gradient_extent
from modflow.cli.main import main
from tests.helpers import Net


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "resnet18",
            {"layer1": (43, 4), "layer2": (99, 8), "layer3": (211, 16), "layer4": (435, 32)},
        ),
        ("resnet50", {"layer4": (427, 32), "avgpool": (None, None)}),
        ("vgg16", {"features": (212, 32)}),
        ("alexnet", {"features": (195, 32)}),
        ("vit_b_16", {"conv_proj": (16, 16), "encoder.layers.encoder_layer_0": (None, 16)}),
    ],
)
def test_known_models_without_weights(name, expected):
    torchvision = pytest.importorskip("torchvision")
    with torch.device("meta"):
        model = torchvision.models.get_model(name)
    for side in (224, 32) if name == "resnet18" else (224,):
        fields = modflow.trace(model, (1, 3, side, side)).receptive_fields()
        assert {call: fields[call] for call in expected} == {
            call: ((size, size), (stride, stride)) for call, (size, stride) in expected.items()
        }
        assert "fc" not in fields


def conv(*args, **options):
    return nn.Conv2d(4, 4, *args, **options)


def step(function, **members):
    return Net(function, "", **members)


def upsampled(**options):
    return [conv(3, 2, 1), nn.Upsample(scale_factor=2, **options), conv(3, padding=1)]


LAYERS = {
    "dilation": ([conv(3, dilation=(2, 3), padding="same"), conv((1, 3), 2)], 2),
    "pools": ([nn.AvgPool2d(3, 2, 1), nn.AvgPool2d(2, ceil_mode=True), conv(3, padding=1)], 4),
    "explicit padding": (
        [nn.ZeroPad2d((2, 0, 0, 1)), conv(3, 2), nn.ReflectionPad2d(1), conv(3)],
        2,
    ),
    "a transposed convolution": ([conv(3, 2, 1), nn.ConvTranspose2d(4, 4, 4, 2, 1), conv(3)], 1),
    "finer than the input": ([nn.ConvTranspose2d(4, 4, 3, 2), conv(3)], 0.5),
    "nearest": (upsampled(), 1),
    "bilinear": (upsampled(mode="bilinear"), 1),
    "bicubic": (upsampled(mode="bicubic"), 1),
    "a pixel shuffle": ([conv(3, 2, 1), nn.PixelShuffle(2), nn.Conv2d(1, 1, 3, padding=1)], 1),
    "space to depth": ([nn.PixelUnshuffle(2), nn.Conv2d(16, 4, 3, padding=1)], 2),
    "branches": (
        [
            step(
                lambda m, x: torch.cat([m.a(x), x], 1)[:, 2:6] + m.b(x),
                a=conv((5, 1), padding="same"),
                b=conv((1, 3), padding="same"),
            ),
            conv(3),
        ],
        1,
    ),
    "a U-Net": (
        [
            step(
                lambda m, x: x + F.interpolate(m.a(x), x.shape[2:]),
                a=nn.Sequential(conv(3, 2, 1), conv(3, 2, 1)),
            ),
            conv(3, 1, 1),
        ],
        1,
    ),
    "mirrored": ([conv(3), step(lambda m, x: m.a(x.flip(3)).flip(3), a=conv(3, padding=1))], 1),
    "depthwise": ([conv(3, groups=4), nn.ChannelShuffle(2), conv(3, groups=2)], 1),
    "pools alone": ([nn.AvgPool2d(3, 2), nn.AvgPool2d(2)], 4),
    "padding by cat": (
        [
            step(lambda m, x: torch.cat([torch.zeros(1, 4, x.shape[2], 20), x], 3)),
            conv(2, dilation=(1, 20)),
        ],
        1,
    ),
    "channels last": (
        [
            conv(3, 2, 1),
            step(lambda m, x: m.a(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), a=nn.Linear(4, 4)),
            conv(3),
        ],
        2,
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_size_is_the_extent_of_the_gradient(name):
    layers, stride = LAYERS[name]
    model, last = nn.Sequential(*layers), str(len(layers) - 1)
    field = modflow.trace(model, (1, 4, 16, 16)).receptive_fields()[last]
    assert field == (gradient_extent(model, last, torch.randn(1, 4, 64, 64)), (stride, stride))


def test_one_and_three_dimensions():
    model = nn.Sequential(nn.Conv3d(1, 2, (1, 3, 5), (1, 2, 2)), nn.MaxPool3d(2))
    assert modflow.trace(model, (1, 1, 4, 16, 16)).receptive_fields()["1"] == ((2, 5, 7), (2, 4, 4))
    layers = {
        "a": nn.Embedding(9, 4),
        "b": nn.Conv1d(4, 4, 3, dilation=4),
        "c": nn.GRU(4, 4, batch_first=True),
    }
    fields = modflow.trace(
        step(lambda m, x: m.c(m.b(m.a(x).mT).mT), **layers), (2, 20)
    ).receptive_fields()
    assert [fields[name] for name in "abc"] == [((1,), (1,)), ((9,), (1,)), ((None,), (1,))]


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_channels_of_a_sequence_are_no_grid(batch_first):
    model = nn.Sequential(
        nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 2, batch_first=batch_first)
    )
    fields = modflow.trace(model, (3, 5, 4)).receptive_fields()
    assert (fields["0"], fields["1"]) == (((1,), (1,)), ((None,), (1,)))


def test_pooling_along_one_dimension_and_squeeze_and_excitation():
    model = nn.Sequential(conv(3), step(lambda m, x: x * x.mean(2, True)), nn.GroupNorm(2, 4))
    fields = modflow.trace(model, (1, 4, 9, 9)).receptive_fields()
    assert [fields[name].size for name in "012"] == [(3, 3), (None, 3), (None, None)]


def test_an_unknown_op_leaves_out_what_follows():
    model = nn.Sequential(conv(3), step(lambda m, x: torch.linalg.matrix_exp(x)), conv(3))
    with pytest.warns(UserWarning, match="matrix_exp"):
        assert list(modflow.trace(model, (1, 4, 9, 9)).receptive_fields()) == ["0"]


def test_values_that_leave_torch_are_warned_of():
    model = nn.Sequential(step(lambda m, x: x / x.max().item()), conv(3))
    with pytest.warns(UserWarning, match="Values leave torch at item"):
        modflow.trace(model, (1, 4, 9, 9)).receptive_fields()


def test_the_default_dtype_does_not_round_positions():
    traced = modflow.trace(nn.Sequential(nn.Conv1d(2, 2, 3, dilation=301)), (1, 2, 999))
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert traced.receptive_fields()["0"] == ((603,), (1,))
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_command(capsys):
    pytest.importorskip("torchvision")
    assert main(["fields", "torchvision:resnet18", "-i", "1,3,224,224"]) == 0
    assert ["layer4", "435×435", "32×32"] in [
        x.split() for x in capsys.readouterr().out.splitlines()
    ]


def test_the_padding_of_a_fold_does_not_make_the_field_endless():
    def patches(m, x):
        return F.fold(
            F.unfold(x, 3, padding=1).mean(1, keepdim=True).expand(-1, 36, -1), 16, 3, padding=1
        )

    model = nn.Sequential(conv(1), step(patches), conv(1))
    assert modflow.trace(model, (1, 4, 16, 16)).receptive_fields()["2"] == ((5, 5), (1, 1))
    assert gradient_extent(model, "2", torch.randn(1, 4, 16, 16)) == (5, 5)
