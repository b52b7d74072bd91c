"""Inputs and outputs of every form, generated and declared."""

from collections import UserDict, namedtuple
from copy import deepcopy
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import modflow
from benchmarks import oracle
from tests.helpers import SIZE, Net, check, edges, torchvision_model, weightless

Pair = namedtuple("Pair", "left right")


@dataclass
class Batch:
    image: torch.Tensor
    label: str = "cat"


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, y, name="", *, scale=1.0):
        return {"first": self.a(x) * scale, "second": self.b(y), "name": name, "nothing": None}


X, Y = torch.ones(SIZE), torch.ones(3, 4)


@pytest.mark.parametrize(
    "example",
    [
        {"input_size": [SIZE, (3, 4)]},
        {"input_size": {"x": SIZE, "y": torch.Size([3, 4])}},
        {"input_size": SIZE, "input_kwargs": {"y": Y, "name": "n", "scale": 2}},
        {"input_data": [X, Y, "n"]},
        {"input_data": (X, X)},
        {"input_data": UserDict(x=X, y=Y)},
        {"input_kwargs": {"x": X, "y": Y}},
        {},
    ],
)
def test_two_inputs_and_a_dict_of_outputs(example):
    graph = modflow.layer_graph(Two(), **example)
    assert edges(graph) == {"x>a", "y>b", "a>out:first", "b>out:second"}
    assert graph.graph["run"] == ("real" if example else "symbolic")


def test_a_scalar_keyword_only_input():
    graph = modflow.layer_graph(Two(), {"x": SIZE, "y": SIZE, "scale": ()})
    assert graph.nodes["<input:scale>"]["out_shapes"] == [()]
    assert graph.consumers("<input:scale>") == ["<output:first>"]


@pytest.mark.parametrize(
    ("batch", "take", "name"),
    [
        ([X, "text"], lambda x: x[0], "x.0"),
        ({"image": [X]}, lambda x: x["image"][0], "x.image.0"),
        (Pair(None, X), lambda x: x.right, "x.right"),
        (Batch(X), lambda x: x.image, "x.image"),
        (SimpleNamespace(_store=SimpleNamespace(pos=X)), lambda x: x._store.pos, "x.pos"),
    ],
)
def test_nested_inputs(batch, take, name):
    check(Net(lambda m, x: m.a(take(x))), f"{name}>a a>out", batch)


@pytest.mark.parametrize(
    ("pack", "name"),
    [
        (lambda y: (3, [y]), "out:1.0"),
        (lambda y: Pair(y, "text"), "out:left"),
        (Batch, "out:image"),
        (lambda y: {"cache": SimpleNamespace(keys=[y, y * 2])}, "out:cache"),
        (lambda y: torch.distributions.Normal(y, 1.0), "out"),
    ],
)
def test_nested_outputs(pack, name):
    check(Net(lambda m, x: pack(m.a(x))), f"x>a a>{name}", runs=["auto"])


def test_no_tensor_at_all():
    check(Net(lambda m, x: m.a(torch.ones(len(x), 4))), "a>out", "text")
    graph = check(Net(lambda m, x: str(m.a(x).shape)), "x>a", notes=1)
    assert "<output>" in graph


class Recorder(nn.Module):
    def __init__(self, seen):
        super().__init__()
        self.words, self.kinds, self.a = nn.Embedding(50, 4), nn.Embedding(2, 4), nn.Linear(4, 4)
        self.see = lambda *given: seen.append(given)

    def forward(self, text, kind, mask, keep, x):
        self.see(text, kind, mask, keep, x)
        y = (self.words(text) + self.kinds(kind)) * (1.0 - mask)[..., None]
        return self.a(y.masked_fill(keep[..., None], 0) + x)


def test_dtypes_and_ranges_are_worked_out():
    seen = []
    modflow.layer_graph(Recorder(seen), [(1, 30)] * 4 + [(4,)])
    text, kind, mask, keep, x = seen[-1]
    assert [t.dtype for t in seen[-1]] == [
        torch.long,
        torch.long,
        torch.float,
        torch.bool,
        torch.float,
    ]
    assert 2 < text.max() < 50 and kind.max() == 1
    assert mask.tolist() == keep.tolist() == [[1] * 29 + [0]]
    modflow.layer_graph(Recorder(seen), [(1, 30)] * 4 + [(4,)])
    assert torch.equal(seen[-1][-1], x)


@pytest.mark.parametrize("dtypes", [torch.int32, "int32", [torch.int32], {"x": "torch.int32"}])
def test_dtypes_can_be_given(dtypes):
    seen = []
    model = Net(lambda m, x: (seen.append(x.dtype), m.e(x))[1], "", e=nn.Embedding(5, 2))
    modflow.layer_graph(model, SIZE, dtypes=dtypes)
    assert seen == [torch.int32]


def test_an_example_declared_as_lightning_does():
    model = Net(lambda m, x: m.a(x), example_input_array=torch.ones(7, 4))
    assert modflow.layer_graph(model).nodes["a"]["out_shapes"] == [(7, 4)]


def test_an_example_declared_by_timm():
    model = pytest.importorskip("timm").create_model("test_vit", in_chans=1, img_size=32)
    assert modflow.layer_graph(model).nodes["<input:x>"]["out_shapes"] == [(1, 1, 32, 32)]


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("GPT2LMHeadModel", {"input_ids": (1, 16)}),
        ("ViTModel", {"pixel_values": (1, 3, 224, 224)}),
        ("T5Model", {"input_ids": (1, 16), "decoder_input_ids": (1, 16)}),
        ("WhisperModel", {"input_features": (1, 80, 3000), "decoder_input_ids": (1, 16)}),
        ("CLIPModel", {"input_ids": (1, 16), "pixel_values": (1, 3, 224, 224)}),
        ("Wav2Vec2Model", {"input_values": (1, 16000)}),
    ],
)
def test_an_example_declared_by_transformers(name, inputs):
    graph = modflow.layer_graph(weightless(name))
    shapes = {node: graph.nodes[node]["out_shapes"] for node in graph.find("<input:*")}
    assert shapes == {f"<input:{key}>": [shape] for key, shape in inputs.items()}
    assert graph.graph["notes"] == []


def test_a_tokenizer_batch_and_a_cache_that_is_left_alone():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2)
    model, ids = transformers.GPT2Model(config).eval(), torch.tensor([[5, 6]])
    cache = model(ids).past_key_values
    batch = transformers.BatchEncoding({"input_ids": ids})
    graph = modflow.layer_graph(model, input_data=batch, input_kwargs={"past_key_values": cache})
    assert graph.find("<output*") == [f"<output:{key}>" for key in model(ids)]
    assert "<input:past_key_values.layers.0.keys>" in graph.producers("h.0.attn.c_proj")
    assert cache.get_seq_length() == 2


def test_symbolic_resnet_equals_the_real_one(resnet18, resnet):
    graph = modflow.layer_graph(resnet18, reduce=False)
    assert graph.graph["run"] == "symbolic"
    assert list(graph.edges) == list(resnet.view(reduce=False).edges)
    assert not modflow.diff(graph, resnet)
    x = torch.randn(1, 3, 32, 32)
    replayed = modflow.trace(resnet18).graph_module()
    assert oracle.replay_mismatch(deepcopy(resnet18).eval(), replayed, (x,)) is None


@pytest.mark.parametrize("name", ["vit_b_32", "convnext_tiny", "shufflenet_v2_x0_5"])
def test_symbolic_and_real_runs_agree(name):
    with torch.device("meta"):
        model = torchvision_model(name)
    symbolic, concrete = (modflow.layer_graph(model, size) for size in (None, (1, 3, 224, 224)))
    assert not modflow.diff(symbolic, concrete) and symbolic.graph["notes"] == []


def test_a_wrapped_function_that_hides_layers_needs_an_input():
    with pytest.raises(modflow.TraceError, match="without an example input"):
        modflow.layer_graph(torchvision_model("swin_t"))


def test_a_symbolic_run_notes_a_test_for_tensors():
    model = Net(lambda m, x: m.a(x) if isinstance(x, torch.Tensor) else m.b(x))
    assert "tested for its type" in modflow.layer_graph(model).graph["notes"][0]


def test_an_image_with_mask_in_its_name_is_an_image():
    class Inpainter(nn.Linear):
        def forward(self, masked_image, mask_features, image_mask):
            seen.append([masked_image.dtype, mask_features.dtype, image_mask.dtype])
            return super().forward(masked_image * mask_features * image_mask)

    seen = []
    modflow.layer_graph(Inpainter(4, 4), [SIZE] * 3)
    assert seen == [[torch.float32, torch.float32, torch.bool]]


def test_a_guess_that_does_not_help_is_taken_back():
    with pytest.raises(modflow.TraceError, match="shapes cannot be multiplied"):
        modflow.layer_graph(nn.Linear(4, 4), (1, 5))


@pytest.mark.parametrize("size", [(2, 80, 3000), {"input_features": (2, 80, 3000)}])
def test_a_decoder_gets_ids_if_only_the_encoders_shape_is_given(size):
    model = weightless("WhisperForConditionalGeneration")
    graph = modflow.layer_graph(model, size)
    assert graph.nodes["<input:decoder_input_ids>"]["out_shapes"] == [(2, 16)]
    assert graph.graph["notes"][0] == "modflow added decoder_input_ids of shape (2, 16)"
    with pytest.raises(modflow.TraceError, match="Check input_size") as caught:
        modflow.layer_graph(model, (1, 80, 100))
    assert "<input:decoder_input_ids>" not in caught.value.partial
