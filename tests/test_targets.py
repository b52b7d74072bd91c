"""Models as people have them: methods, functions, pipelines, and offloaded weights."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import modflow
from benchmarks.zoo import fingerprint
from modflow import ModflowError, TraceError
from tests.helpers import SIZE, Net, contents, edges, saved_and_loaded, tiny_llama, weightless


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Linear(4, 600), nn.BatchNorm1d(600), nn.Linear(600, 600))
        self.head, self.scale = nn.Linear(600, 4), nn.Parameter(torch.ones(600))

    def encode_image(self, picture):
        return self.image(picture) * self.scale

    def forward(self, x):
        return self.head(self.encode_image(x))

    def twice(self, x):
        return self(self(x))


@pytest.mark.parametrize("run", ["auto", "real"])
def test_a_method(run):
    model = Towers()
    before = fingerprint(model)
    graph = modflow.layer_graph(model.encode_image, SIZE, run=run, mode="train", depth=1)
    assert edges(graph) == {"picture>image", "image>out", "scale>out"}
    graph = modflow.layer_graph(model.twice, SIZE, run=run, depth=1)
    assert graph.producers("image.0:2") == ["head"] and graph.has_edge("head", "image:2")
    assert contents(modflow.layer_graph(model.forward, SIZE)) == contents(
        modflow.layer_graph(model, SIZE)
    )
    assert fingerprint(model) == before


def test_a_method_can_be_replayed_cut_and_pruned():
    model, x = Towers().eval(), torch.randn(3, 4)
    traced = modflow.trace(model.twice, SIZE)
    head, tail = traced.extract("head"), traced.extract("<output>", inputs="head")
    assert_close(saved_and_loaded(tail)(head(x)), model.twice(x))
    assert_close(traced.graph_module().train().eval()(x), model.twice(x))
    assert_close(traced.graph_module().train()(x), copy.deepcopy(model).train().twice(x))
    assert traced.prune(0.5).twice(x).shape == x.shape


def test_generate():
    model, options = tiny_llama(), {"max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0}
    graph = modflow.layer_graph(
        model.generate, input_data=torch.tensor([[5, 6]]), input_kwargs=options
    )
    assert graph.find("lm_head") == ["lm_head", "lm_head:2", "lm_head:3"]
    assert "lm_head" in graph.producers("model.embed_tokens:2")


def test_a_function_with_its_modules_and_optimizer():
    g, d = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(4, 1)
    optimizer = torch.optim.Adam(g.parameters())

    def step(noise):
        (loss := d(g(noise)).mean()).backward()
        optimizer.step()
        return loss

    before = fingerprint(g), fingerprint(d)
    graph = modflow.layer_graph(step, SIZE, modules={"g": g, "d": d}, mode="train")
    assert {"noise>g.0", "g.0>g.1", "g.1>d", "d>out"} <= edges(graph)
    assert (graph.graph["name"], graph.graph["params"]) == ("step", 33)
    assert (fingerprint(g), fingerprint(d)) == before
    assert not optimizer.state and d.weight.grad is None


class Pipeline:
    def __init__(self):
        self.encoder, self.steps = nn.Linear(4, 4), [nn.Linear(4, 4), nn.Dropout()]
        self.train, self.calls = {"last": nn.Linear(4, 2)}, 0

    def encode(self, prompt):
        return self.encoder(prompt)

    def __call__(self, prompt):
        self.calls += 1
        return self.train["last"](self.steps[1](self.steps[0](self.encode(prompt))))


def test_an_object_that_holds_modules():
    pipeline = Pipeline()
    traced = modflow.trace(pipeline, SIZE)
    assert list(traced.layer_graph())[:-1] == ["<input:prompt>", "encoder", "steps.0", "train.last"]
    assert edges(modflow.layer_graph(pipeline.encode, SIZE)) == {"prompt>encoder", "encoder>out"}
    assert pipeline.calls == 0 and pipeline.steps[1].training
    with pytest.raises(ModflowError, match="needs a module or its method"):
        traced.extract("encoder")


def test_a_function_that_belongs_to_no_python_module():
    layer = nn.Linear(4, 4)
    function = eval("lambda x: layer(x)", {"layer": layer})
    assert function.__module__ is None
    graph = modflow.layer_graph(function, (1, 4), modules={"fc": layer})
    assert list(graph) == ["<input:x>", "fc", "<output>"]


def test_a_function_that_needs_no_argument_is_given_none():
    net = nn.Linear(4, 2)
    graph = modflow.layer_graph(lambda count=3: net(torch.ones(count, 4)), modules={"net": net})
    assert graph.nodes["net"]["out_shapes"] == [(3, 2)]


@pytest.mark.parametrize(
    ("model", "modules", "message"),
    [
        (lambda x: x, None, "name them: modules="),
        (lambda x: x, [nn.ReLU()], "must map names to modules"),
        (lambda x: x, {"a": 1}, "'a' is a int"),
        (nn.ReLU(), {"a": nn.ReLU()}, "Pass the function too"),
    ],
)
def test_bad_targets(model, modules, message):
    with pytest.raises(ModflowError, match=message):
        modflow.layer_graph(model, SIZE, modules=modules)


def test_a_model_without_forward_is_told_of_its_methods():
    class Codec(nn.Module):
        def encode(self, x):
            return x

    with pytest.raises(TraceError, match=r"has no forward(.|\n)*--method encode") as caught:
        modflow.layer_graph(Codec(), SIZE)
    assert "input_size" not in str(caught.value)


def test_lightning_spreads_a_list():
    model = nn.Bilinear(4, 3, 2)
    model.example_input_array = [torch.ones(1, 4), torch.ones(1, 3)]
    assert len(modflow.layer_graph(model).find("<input:*")) == 2


def tiny_vit():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return transformers.ViTModel(transformers.ViTConfig(**sizes, num_hidden_layers=1))


def tied_llama():
    model = tiny_llama()
    model.config.tie_word_embeddings = True
    return type(model)(model.config)


def tied_norm():
    model = Net(lambda m, x: m.b(m.norm(m.a(x))), "ab", norm=nn.BatchNorm1d(4))
    model.b.weight, model.example_input_array = model.a.weight, torch.randn(SIZE)
    return model


def offloaded(way, model, folder):
    accelerate = pytest.importorskip("accelerate")
    if way == "cpu":
        return accelerate.cpu_offload(model, "cpu", offload_buffers=True)
    if way == "disk":
        return accelerate.disk_offload(model, folder, "cpu")
    model.save_pretrained(folder)
    places = {"model.layers.0": "cpu", "model.rotary_emb": "cpu"}
    places |= dict.fromkeys(
        ["model.embed_tokens", "model.layers.1", "model.norm", "lm_head"], "disk"
    )
    return type(model).from_pretrained(folder, device_map=places, offload_folder=folder / "rest")


@pytest.mark.parametrize(
    ("way", "build"),
    [
        ("cpu", tiny_vit),
        ("cpu", tied_llama),
        ("cpu", tied_norm),
        ("disk", tied_llama),
        ("map", tied_llama),
    ],
)
@pytest.mark.on_cpu
def test_an_offloaded_model_gives_the_same_graph(way, build, tmp_path):
    plain = build().eval()
    model = offloaded(way, copy.deepcopy(plain), tmp_path)
    assert any(weight.is_meta for weight in model.parameters())
    for run in ("real", "shapes", "auto"):
        expected, graph = (
            modflow.layer_graph(m, run=run, reduce=False, mode="train") for m in (plain, model)
        )
        assert contents(graph) == contents(expected) and graph.graph == expected.graph
        x = torch.randn(expected.nodes[next(iter(expected))]["out_shapes"][0])
        x = x.abs().long() if build is tied_llama else x
        assert_close(model(x)[0], plain(x)[0])
    with pytest.raises(ModflowError, match="offloaded"):
        modflow.trace(model).extract("<output>")


@pytest.mark.parametrize(
    ("model_type", "reached"),
    [
        ("llava", "vision_tower"),
        ("paligemma", "vision_tower"),
        ("gemma3", "vision_tower"),
        ("qwen2_5_vl", "visual"),
        ("idefics3", "vision_model"),
        ("voxtral", "audio_tower"),
        ("wav2vec2-bert", "encoder"),
    ],
)
def test_every_tower_is_reached_without_an_input(model_type, reached):
    transformers = pytest.importorskip("transformers", minversion="5")
    # By default Gemma 3 pools 14 patches into 16 tokens, which no image can do.
    settings = {"mm_tokens_per_image": 49} if model_type == "gemma3" else {}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    before, graph = config.to_dict(), modflow.layer_graph(model)
    assert graph.graph["run"] == "shapes" and config.to_dict() == before
    assert not any("never ran" in note for note in graph.graph["notes"])
    assert "<output:last_hidden_state>" in graph.downstream(reached)


def test_a_part_that_the_chosen_input_does_not_reach_is_named():
    model = Net(lambda m, x: m.a(x), "a", tower=nn.Sequential(nn.Linear(4, 12)))
    model.example_input_array = torch.ones(SIZE)
    (note,) = modflow.layer_graph(model).graph["notes"]
    assert note.startswith(
        "tower never ran on the input that modflow chose, which leaves out 75.0%"
    )
    assert not modflow.layer_graph(model, SIZE).graph["notes"]


def test_an_input_that_cannot_be_chosen_is_asked_for_by_name():
    model = weightless("InformerModel", prediction_length=4)
    with pytest.raises(TraceError, match="-i past_time_features=SHAPE -i past_observed_mask=SHAPE"):
        modflow.layer_graph(model)


def test_a_function_wrapped_as_a_module_goes_by_its_own_name():
    def as_module(function):
        class Func(nn.Module):
            def forward(self, x):
                return function(x)

        return Func()

    def rotate(x):
        return -x.flip(1)

    model = Net(lambda m, x: m.turn(m.a(x)), turn=as_module(rotate))
    assert modflow.layer_graph(model, SIZE).nodes["a"]["ops"] == ["rotate"]
