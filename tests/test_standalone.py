"""A standalone part is plain torch, follows the model, and is never wrong in silence."""

import copy
import math
import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import fx, nn
from torch.nn import functional as F
from torch.testing import assert_close

import modflow
from benchmarks.extraction import hooked
from benchmarks.zoo import fingerprint
from modflow import ModflowError
from tests.helpers import Net, large, python, saved_and_loaded, tiny_llama, torchvision_model

TOKENS = (2, 6, 4)


def standalone(model, outputs="c", inputs=None, size=TOKENS, **options):
    before = fingerprint(model)
    part = modflow.trace(model, size, **options).extract(outputs, inputs, standalone=True)
    assert fingerprint(model) == before
    assert type(part).__mro__[1] is fx.GraphModule
    return part


def between(op, **members):
    """A model with `op` between its layers `b` and `c`."""
    return large(lambda m, x: m.c(op(m, m.b(m.a(x)))), **members)


def seeded(function, *args):
    torch.manual_seed(1)
    return function(*args)


def clipped(y):
    return y / y.abs().max() if y.abs().max() > 0.9 else y


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, y):
        return y.round()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def without_gradient(m, y):
    with torch.no_grad():
        scale, target = y.abs().mean(), m.a(y)
    return y * scale + target


def written_through_a_view(m, y):
    padded = torch.zeros(y.shape[0], y.shape[1] + 1, 4)
    padded[:, 1:].copy_(y)
    padded[:, 0] = m.a(y).sum(1)
    return padded


def into_a_constant(m, y):
    total = torch.zeros(4)
    total += y.mean((0, 1))
    return total


def rounded_in_place(m, y):
    with torch.no_grad():
        y.round_()
    return y


class Optional(nn.Module):
    def forward(self, y):
        return y, y.mean() if y.size(1) > 50 else None


def with_optional(m, y):
    y, extra = m.optional(y)
    return y if extra is None else y + extra


FOLLOWED = {
    "no_grad in place": rounded_in_place,
    "computed rate": lambda m, y: F.dropout(y, 1 / y.shape[1], m.training),
    "view": lambda m, y: y.view(y.shape[0], -1, 2, 4).sum(2),
    "len": lambda m, y: y.reshape(len(y), -1, 4) / len(y),
    "float": lambda m, y: y * (1.0 / y.size(1)) / math.sqrt(y.shape[1]),
    "int": lambda m, y: y[:, : int(y.shape[1] ** 0.5)],
    "min": lambda m, y: y[:, : min(y.shape[1], 7)],
    "arange": lambda m, y: y + torch.arange(y.size(1), device=y.device)[:, None].to(y.dtype),
    "buffer": lambda m, y: y + m.table[: y.size(1)] * m.table.mean(),
    "parameter": lambda m, y: torch.cat([m.token.expand(y.shape[0], 1, -1), y], 1),
    "reflected": lambda m, y: 1 - 2 / (y**2 + 1),
    "item": lambda m, y: y * y.mean().item(),
    "chunk": lambda m, y: torch.cat(y.chunk(2, -1)[::-1], -1),
    "max": lambda m, y: y.max(1).values,
    "helper": lambda m, y: clipped(y),
    "custom function": lambda m, y: Doubling.apply(y),
    "no_grad": without_gradient,
    "writes": written_through_a_view,
    "constant": into_a_constant,
    "noise": lambda m, y: y + torch.randn(4),
    "dropout": lambda m, y: y + F.dropout(y, 0.5, m.training),
    "rate": lambda m, y: y * (0.5 if m.training else 2.0),
    "new module": lambda m, y: nn.Softmax(1)(y),
}


@pytest.mark.parametrize("op", FOLLOWED.values(), ids=FOLLOWED)
def test_the_code_around_the_cut_is_followed_even_after_loading(op):
    model = between(op, table=nn.Buffer(torch.randn(20, 4)), token=nn.Parameter(torch.randn(4)))
    part = standalone(model)
    for each in (part, saved_and_loaded(part), copy.deepcopy(part)):
        for size, training in ((TOKENS, False), ((5, 10, 4), True), ((1, 2, 4), False)):
            x = torch.randn(size) * size[0]
            results = [seeded(module.train(training), x) for module in (each, model)]
            assert_close(*results)
            pairs = zip(results, (each, model), strict=True)
            assert_close(*(torch.autograd.grad(y.sum(), m.a.weight) for y, m in pairs))


@pytest.mark.parametrize("name", ["arange", "buffer", "parameter"])
def test_it_can_be_converted(name):
    members = {"table": nn.Buffer(torch.randn(20, 4)), "token": nn.Parameter(torch.randn(4))}
    model, x = between(FOLLOWED[name], **members), torch.randn(3, 5, 4).double()
    part = saved_and_loaded(standalone(model)).double()
    assert model.a.weight.dtype == torch.float32
    assert_close(part(x), model.double()(x))
    assert part.to("meta")(x.to("meta")).is_meta


ASSERTED = {
    "optional": (with_optional, lambda p: p(torch.ones(2, 60, 4))),
    "inference": (
        lambda m, y: -y if torch.is_inference_mode_enabled() else y,
        lambda p: torch.inference_mode()(p)(torch.ones(TOKENS)),
    ),
    "size": (lambda m, y: y.flip(1) if y.size(1) > 50 else y, lambda p: p(torch.ones(2, 60, 4))),
    "chunks": (
        lambda m, y: sum(y * at for at in range(1 + y.size(1) // 50)),
        lambda p: p(torch.ones(2, 60, 4)),
    ),
    "values": (lambda m, y: -y if y.abs().max() > 99 else y, lambda p: p(torch.ones(TOKENS) * 1e6)),
    "rank": (lambda m, y: y / y.shape[-2], lambda p: p(torch.ones(2, 3, 5, 4))),
    "dtype": (
        lambda m, y: y.clamp(max=0) if y.dtype == torch.bfloat16 else y,
        lambda p: p.bfloat16()(torch.ones(TOKENS).bfloat16()),
    ),
    "mode": (lambda m, y: y.relu() if m.training else y, lambda p: p.train()(torch.ones(TOKENS))),
    "grad mode": (
        lambda m, y: y if torch.is_grad_enabled() else -y,
        lambda p: torch.enable_grad()(p)(torch.ones(TOKENS)),
    ),
    "autocast": (
        lambda m, y: -y if torch.is_autocast_enabled("cpu") else y,
        lambda p: torch.autocast("cpu")(p)(torch.ones(TOKENS)),
    ),
}


@pytest.mark.parametrize(("op", "other_call"), ASSERTED.values(), ids=ASSERTED)
def test_another_branch_fails_an_assertion(op, other_call):
    model, x = between(op, optional=Optional()), torch.randn(3, 7, 4)
    part = standalone(model)
    for each in (saved_and_loaded(part), part):
        with torch.no_grad():
            assert_close(each(x), model(x))
        with pytest.raises(AssertionError, match="Trace the model as you now call it"):
            other_call(each)


def test_autocast_is_asserted_for_the_device_that_the_code_asks_about():
    part = standalone(between(lambda m, y: -y if torch.is_autocast_enabled("cuda") else y))
    torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would need a GPU.
    try:
        with pytest.raises(AssertionError, match="depends on autocast"):
            part(torch.ones(TOKENS))
    finally:
        torch.set_autocast_enabled("cuda", False)


def counting(m, y):
    m.counts["steps"] += 1
    return -y if m.counts["steps"] > 1000 else y


def averaging(m, y):
    m.mean = 0.5 * m.mean + y.detach().mean()
    return y - m.mean


REFUSED = {
    "loop": (lambda m, y: torch.stack([y[:, at] for at in range(y.size(1))]), r"\.py:\d+ depends"),
    "rows": (
        lambda m, y: torch.stack([row.flip(0) for row in y]),
        r"\.py:\d+ depends on getting 2",
    ),
    "numpy": (lambda m, y: y / np.sqrt(y.shape[1]), r"\.py:\d+ depends on a size"),
    "table": (lambda m, y: y * {6: 2}.get(y.shape[1], 3), r"\.py:\d+ depends on a size"),
    "memory": (
        lambda m, y: y * y.detach().cpu().numpy().max(),
        r"\.py:\d+ hands a tensor's memory",
    ),
    "random": (lambda m, y: y * random.choice([1, 1]), "a random draw outside torch"),
    "generator": (lambda m, y: y * (m.draws.random() < 2), "a random draw outside torch"),
    "counter": (counting, "changes its attribute counts"),
    "state": (averaging, "another result than the model"),
}


@pytest.mark.parametrize(("op", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_names_the_cause_and_a_cut_that_works(op, cause):
    model = between(op, counts={"steps": 0}, draws=np.random.default_rng(0), mean=torch.zeros(()))
    with pytest.raises(ModflowError, match=cause) as caught:
        standalone(model)
    assert "Cut at 'b' instead" in str(caught.value)


def test_a_refusal_names_the_module_around_the_line():
    model = nn.Sequential(between(REFUSED["loop"][0]), nn.Linear(4, 4))
    with pytest.raises(ModflowError, match=r"Cut at '0' or '0\.b' instead"):
        standalone(model, "0.c")
    assert standalone(model, "0")(torch.ones(1, 9, 4)).shape == (9, 1, 4)


def test_a_seed_is_noticed_even_if_torch_has_it_already():
    def body(m, x):
        torch.manual_seed(42)
        return m.c(m.b(x) + torch.randn_like(x))

    model = large(body)
    torch.manual_seed(42)
    with pytest.raises(ModflowError, match="sets torch's random state"):
        standalone(model)


def test_a_helper_that_seeds_torch_is_called_whole():
    model, x = between(lambda m, y: with_fixed_noise(y)), torch.randn(3, 9, 4)
    assert_close(standalone(model)(x), model(x))


def with_fixed_noise(y):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(3)
        return y + torch.randn_like(y)


def test_a_call_with_other_parameters_is_refused_even_if_they_are_equal_now():
    model = between(lambda m, y: torch.func.functional_call(m.a, {"bias": m.a.bias + 0}, (y,)))
    with pytest.raises(ModflowError, match="calls a with other parameters"):
        standalone(model)


def test_a_cast_to_bool_is_no_branch():
    model, x = between(lambda m, y: y * y.relu().bool()), torch.randn(3, 9, 4)
    assert_close(standalone(model)(x), model(x))


def test_a_gradient_hook_that_a_copy_lacks_causes_a_warning():
    model = between(lambda m, y: y)
    model.c.weight.register_hook(torch.zeros_like)
    standalone(model, "b")
    with pytest.warns(UserWarning, match=r"c\.weight.* lack the gradient hooks"):
        standalone(model, "c")


def test_a_module_that_a_hook_calls_keeps_its_buffers():
    model, norm = between(lambda m, y: y), nn.BatchNorm1d(4)

    def observe(module, args, y):
        norm(y.flatten(0, 1))

    model.a.register_forward_hook(observe)
    standalone(model)
    assert_close(norm.state_dict(), nn.BatchNorm1d(4).state_dict())


def test_a_module_that_a_hook_updates_through_data_keeps_its_weights():
    model, teacher = between(lambda m, y: y), nn.Linear(4, 4)

    def decay(module, args, y):
        teacher.weight.data.mul_(0.9)

    model.a.register_forward_hook(decay)
    before = teacher.weight.clone()
    standalone(model)
    assert torch.equal(teacher.weight, before)


GLOBAL_NORM = nn.BatchNorm1d(4)


class Observed(nn.Module):
    def forward(self, y):
        GLOBAL_NORM(y.flatten(0, 1))
        return y + 1


def test_a_global_module_that_a_layer_calls_keeps_its_buffers():
    standalone(between(lambda m, y: m.k(y), k=Observed()))
    assert_close(GLOBAL_NORM.state_dict(), nn.BatchNorm1d(4).state_dict())


def test_a_weightless_model_is_refused():
    with pytest.raises(ModflowError, match="on the meta device"):
        modflow.trace(between(lambda m, y: y).to("meta"), TOKENS).extract("c", standalone=True)


def test_a_list_of_outputs_is_not_spoiled_by_later_writes():
    model, x = between(lambda m, y: m.act(y), act=nn.ReLU(inplace=True)), torch.randn(3, 5, 4)
    results = standalone(model, ["b", "c"])(x)
    assert_close(results, {"b": model.b(model.a(x)), "c": model(x)})


class Quantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.largest = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.largest = torch.maximum(self.largest, x.detach().abs().max())
        return x / self.largest


def test_a_buffer_that_forward_assigns_stays_as_it_is_in_the_model():
    model = nn.Sequential(Quantizer(), nn.Linear(4, 4))
    assert standalone(model, "1").get_buffer("0.largest") == model[0].largest == 0


def test_a_name_that_fx_cannot_use_is_warned_of():
    with pytest.warns(UserWarning, match="_graph.weight"):
        standalone(between(lambda m, y: m.graph(y), graph=nn.Linear(4, 4)))


def test_a_mask_that_pads_nothing_in_the_trace_is_still_used():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, intermediate_size=8, initializer_range=0.5)
    model, ids = transformers.BertModel(config).eval(), torch.randint(99, (2, 6))
    traced, mask = modflow.trace(model, input_data=(ids, ids * 0 + 1)), (ids * 0 + 1).tril(2)
    part = traced.extract("encoder.layer.0", standalone=True)
    assert_close(part(ids, mask), hooked(model, "encoder.layer.0", (ids, mask)))


def test_a_trace_of_one_sample_gives_a_part_that_trains_a_batch_norm():
    model, x = between(lambda m, y: m.norm(y), norm=nn.BatchNorm1d(4)), torch.randn(5, 4)
    assert_close(standalone(model, size=(1, 4)).train()(x), model.train()(x))


def test_a_branch_for_integer_inputs():
    part = standalone(large(lambda m, x: m.c(x / 255 if x.dtype == torch.uint8 else x)))
    assert part.double()(torch.ones(TOKENS).double()).dtype == torch.float64
    with pytest.raises(AssertionError, match="depends on dtype"):
        part(torch.ones(TOKENS, dtype=torch.uint8))


def test_a_tail_takes_the_dict_of_a_head():
    model, x = large(lambda m, x: m.c(m.b(y := m.a(x)) + y)), torch.randn(3, 5, 4)
    features, tail = standalone(model, ["a", "b"])(x), standalone(model, "c", ["b", "a"])
    for each in (tail, saved_and_loaded(tail)):
        results = each(features), each(features["b"], features["a"]), each(**features)
        assert_close(results, (model(x),) * 3)


Pair = namedtuple("Pair", "first second")


def test_later_calls_ops_and_results_can_be_named():
    model = large(lambda m, x: Pair(m.b(torch.cat([m.a(m.a(x)), m.c(x)], 1)), x + 1))
    x, names = torch.randn(3, 5, 4), ["a:2", "<output:first>", "<output>"]
    traced = modflow.trace(model, TOKENS)
    names += [node for node in traced.layer_graph() if node.startswith("<op:")]
    results = saved_and_loaded(traced.extract(names, standalone=True))(x)
    assert_close(results, traced.extract(names)(x))
    assert type(results["<output>"]) is Pair


class Appending(nn.Linear):
    def forward(self, x, skips):
        skips.append(super().forward(x))
        return x.flip(1), x.size(1)


class Told(nn.Linear):
    length = 0

    def forward(self, x):
        return super().forward(x) / self.length


def test_lists_sizes_and_attributes_pass_between_whole_modules():
    def body(m, x):
        y, m.told.length = m.down(x, skips := [])
        return m.c(m.told(y) + skips.pop())

    model, x = large(body, down=Appending(4, 4), told=Told(4, 4)), torch.randn(3, 9, 4)
    assert_close(saved_and_loaded(standalone(model))(x), model(x))


def test_a_norm_that_the_model_keeps_frozen_stays_frozen():
    class Frozen(Net):
        def train(self, mode=True):
            super().train(mode).stem[0].eval()
            return self

    stem = nn.Sequential(nn.BatchNorm1d(6), nn.BatchNorm1d(6))
    model, x = Frozen(lambda m, x: m.c(m.stem(x)), stem=stem), torch.randn(3, 6, 4)
    part = saved_and_loaded(standalone(model)).train()
    assert_close(part(x), model.train()(x))
    assert part.stem[0].train() is part.stem[0]
    assert_close(part.stem.state_dict(), model.stem.state_dict())


@pytest.fixture(scope="module")
def resnet():
    model = torchvision_model("resnet18").eval()
    return model, modflow.trace(model, (1, 3, 64, 64))


@pytest.mark.filterwarnings("ignore:The TorchScript type system")  # about any GraphModule
def test_a_resnet_backbone_ships(resnet, tmp_path):
    (model, traced), x = resnet, torch.randn(3, 3, 48, 80)
    part, expected = traced.extract("layer3", standalone=True), hooked(model, "layer3", (x,))
    calls = ["conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3"]
    assert [node.target for node in part.graph.nodes][1:-1] == calls
    assert {p.data_ptr() for p in part.parameters()}.isdisjoint(
        p.data_ptr() for p in model.parameters()
    )
    shapes = [{0: torch.export.Dim.AUTO}]
    exported = torch.export.export(part, (x[:2].clone(),), dynamic_shapes=shapes).module()
    for each in (
        exported,
        torch.jit.script(part),
        torch.compile(part, fullgraph=True, backend="eager"),
    ):
        assert_close(each(x), expected)
    torch.save((part, x, expected), tmp_path / "part.pt")
    code = f"""import sys, torch
sys.modules["modflow"] = None
torch.backends.cudnn.allow_tf32 = False
part, x, expected = torch.load({str(tmp_path / "part.pt")!r}, weights_only=False)
torch.testing.assert_close(part(x), expected)"""
    assert (done := python("-c", code)).returncode == 0, done.stderr


def test_the_default_part_names_the_option():
    model, x = between(lambda m, y: y), torch.randn(TOKENS)
    part = modflow.trace(model, TOKENS).extract("c", inputs="a")
    with pytest.raises(ModflowError, match="standalone=True"):
        torch.jit.script(part)
    with pytest.raises(ModflowError, match="standalone=True"):
        shapes = {"args": ({0: torch.export.Dim("n")},)}
        torch.export.export(part, (x,), dynamic_shapes=shapes, strict=False)
    if torch.__version__ >= "2.7":  # Before that, the compiler passes on no reason.
        with pytest.raises(Exception, match="standalone=True"):
            torch.compile(part, fullgraph=True, backend="eager")(x)


@pytest.mark.parametrize("cut", ["model.layers.0", "model.layers.1.self_attn.o_proj"])
@pytest.mark.parametrize("traced_mask", [[1, 1, 1, 1], [0, 1, 1, 1]])
def test_a_llama_with_and_without_padding(cut, traced_mask):
    model, ids = tiny_llama(), torch.randint(96, (3, 7))
    example = {"input_ids": ids[:1, :4], "attention_mask": torch.tensor([traced_mask])}
    traced = modflow.trace(model, input_data=example)
    part = saved_and_loaded(traced.extract(cut, standalone=True))
    assert "LlamaDecoderLayer" in repr(part)
    for mask in (torch.ones_like(ids), torch.ones_like(ids).triu()):
        assert_close(part(ids, mask), hooked(model, cut, (ids, mask)))
    if cut == "model.layers.0":
        tail = traced.extract("lm_head", inputs=cut, standalone=True)
        assert_close(tail(part(ids, mask), attention_mask=mask), model(ids, mask).logits)
