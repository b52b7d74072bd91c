"""The widths that a timm model declares are right after pruning, so timm's own tools work on it."""

import pytest
import torch
from torch import nn

import modflow

timm = pytest.importorskip("timm")


def halved(name, size=64, **options):
    model, x = timm.create_model(name, **options).eval(), torch.randn(1, 3, size, size)
    return model, modflow.trace(model, input_data=x).prune(0.5), x


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_resnet", {"global_pool": "catavgmax"}),
        ("test_convnext", {"head_hidden_size": 40}),
        ("test_efficientnet", {}),
        ("test_byobnet", {}),
        ("test_vit", {"img_size": 64}),
        ("efficientvit_b0", {}),
    ],
)
def test_a_new_classifier_fits(name, options):
    model, pruned, x = halved(name, **options)
    features = pruned.forward_features(x)
    assert pruned.num_features == features.shape[1 if features.ndim == 4 else 2]
    assert pruned.head_hidden_size == pruned.forward_head(features, pre_logits=True).shape[1]
    assert pruned.head_hidden_size < model.head_hidden_size
    assert "forward_features" not in vars(model) | vars(pruned)
    pruned.reset_classifier(7, options.get("global_pool"))
    assert pruned(x).shape == (1, 7)


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_byobnet"])
def test_feature_info_has_the_new_widths(name):
    model, pruned, x = halved(name)
    is_nested = name != "test_resnet"  # Its stages are its own children.
    wrapper = timm.models.FeatureListNet(pruned, (0, 1, 2, 3), flatten_sequential=is_nested)
    assert wrapper.feature_info.channels() == [each.shape[1] for each in wrapper(x)]
    assert model.feature_info == timm.create_model(name).feature_info != pruned.feature_info


@pytest.mark.parametrize("name", ["test_convnext", "test_efficientnet"])
def test_a_backbone_in_another_model(name):
    class Segmenter(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = timm.create_model(name, features_only=True)
            widths = self.backbone.feature_info.channels()
            self.heads = nn.ModuleList(nn.Conv2d(width, 2, 1) for width in widths)

        def forward(self, x):
            return [head(y) for head, y in zip(self.heads, self.backbone(x), strict=True)]

    model, x = Segmenter().eval(), torch.randn(1, 3, 64, 64)
    before = model.backbone.feature_info.channels()
    backbone = modflow.trace(model, input_data=x).prune(0.5).backbone
    assert backbone.feature_info.channels() == [each.shape[1] for each in backbone(x)] != before
    assert model.backbone.feature_info.channels() == before


def test_a_width_that_its_tensor_does_not_confirm_stays():
    model = timm.create_model("test_resnet").eval()
    model.feature_info[1]["num_chs"] = model.head_hidden_size = 999
    pruned = modflow.trace(model, (1, 3, 64, 64)).prune(0.5)
    assert pruned.feature_info[1]["num_chs"] == pruned.head_hidden_size == 999
