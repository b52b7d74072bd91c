"""A part keeps its absent tensors to itself, assumes nothing in silence, and is a usual module."""

import copy
import dataclasses
import queue
import threading
import types
from collections import defaultdict, deque
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import modflow
from modflow import ModflowError
from modflow.editing.parts import trials
from tests.helpers import SIZE, Net, Residual, edges, large, replicated, tiny_llama


def chain(m, x):
    return m.c(m.b(m.a(x)))


def halves(model, cut, end="<output>", size=SIZE, **options):
    traced = modflow.trace(model, size, **options)
    return traced.extract(cut), traced.extract(end, inputs=cut)


class WithState(Net):
    def forward(self, x, state=None):
        return self.body(
            self, x, state or types.SimpleNamespace(seen=[], steps=0, last=torch.zeros(SIZE))
        )


# Absent tensors


def appending(m, x, state):
    state.seen.append(y := m.a(x))
    return m.c(m.b(y))


def writing(m, x, state):
    state.last.copy_(y := m.a(x).detach())
    return m.c(m.b(y))


def counting(m, x, state):
    state.steps += 1
    return m.c(m.b(m.a(x))) * state.steps


@pytest.mark.parametrize("body", [appending, writing, counting])
def test_a_state_that_a_tail_cannot_keep_is_refused_and_unharmed(body):
    head, tail = halves(WithState(body), "b")
    state = types.SimpleNamespace(seen=[], steps=0, last=torch.zeros(SIZE))
    features = head(torch.randn(SIZE), state)
    before = len(state.seen), state.steps
    with pytest.raises(ModflowError, match="its argument 'state'"):
        tail(features, state=state)
    assert (len(state.seen), state.steps) == before


def test_a_key_value_cache():
    model, ids = tiny_llama(), torch.randint(96, (1, 6))
    traced = modflow.trace(model, input_data=ids)
    name = next(key for key, each in model(ids).items() if not torch.is_tensor(each))
    expected = model(ids[:, :1], **{name: model(ids)[name]}).logits

    def decode(cut):
        head, tail = traced.extract(cut), traced.extract("lm_head", inputs=cut)
        return tail(head(ids[:, :1], **{name: cache}))

    cache = model(ids)[name]
    assert_close(decode("model.embed_tokens"), expected)
    cache = model(ids)[name]
    with pytest.raises(ModflowError, match="cannot keep that DynamicCache up to date"):
        decode("model.layers.0")
    assert all(type(x) is torch.Tensor for x in modflow.tracing.nested.tensors_in(cache))


TABLES = {}
latest = None


class Caching(Net):
    def forward(self, x):
        global latest
        if "table" not in TABLES:
            TABLES["table"] = self.a.bias.cos()
        latest = self.a(x)
        return self.b(x) + TABLES["table"]


def test_a_global_gets_no_absent_tensor():
    global latest
    traced = modflow.trace(Caching(None), SIZE)
    TABLES.clear()
    latest = None
    traced.extract("b")(torch.randn(SIZE))
    assert not TABLES and latest is None


class Log:
    items, last = [], None


def test_a_class_a_queue_and_a_global_hook_get_no_absent_tensor():
    def body(m, x):
        Log.items.append(y := m.a(x))
        Log.last = y
        m.jobs.put(y)
        return m.c(m.b(y))

    model, seen = Net(body, jobs=queue.Queue()), []
    tail = halves(model, "b")[1]
    before = len(Log.items), Log.last, model.jobs.qsize(), model.jobs.unfinished_tasks
    with nn.modules.module.register_module_forward_hook(lambda m, args, y: seen.append(y)):
        tail(torch.randn(SIZE))
    assert (len(Log.items), Log.last, model.jobs.qsize(), model.jobs.unfinished_tasks) == before
    assert seen and all(type(y) is torch.Tensor for y in seen)


def test_a_hook_collects_only_real_results():
    model, seen, by_name = Net(chain), [], {}
    for name, layer in model.named_children():
        layer.register_forward_hook(lambda module, args, y: seen.append(y.detach()))
        layer.register_forward_hook(lambda *args, name=name: by_name.update({name: args[2]}))
    tail = halves(model, "b")[1]
    seen.clear()
    by_name.clear()
    result = tail(torch.randn(SIZE))
    assert_close((seen, by_name), ([result], {"c": result}))


def test_an_absent_tensor_that_gets_out_all_the_same_raises():
    tail, hidden = halves(Net(chain), "b")[1], queue.SimpleQueue()  # It is written in C.
    with nn.modules.module.register_module_forward_hook(lambda m, args, y: hidden.put(y)):
        tail(torch.randn(SIZE))
    absent = hidden.get()
    with pytest.raises(ModflowError, match="has no values"):
        absent + 1


# Guesses


def used_after_a_check(m, x):
    if (largest := int(x.argmax())) > 100:
        raise ValueError("too large")
    return m.b(m.a(x)) * largest


def returning_early(m, x):
    y = m.a(x)
    if x.sum() < 0:
        if m.a.bias is not None:
            return -m.b(y)
        raise ValueError("negative")
    return m.b(y)


@pytest.mark.parametrize("body", [used_after_a_check, returning_early])
def test_a_read_that_only_looks_like_a_check(body):
    model, x = large(body), -torch.arange(8.0, 0, -1).view(SIZE)
    traced = modflow.trace(model, input_data=torch.ones(SIZE))
    assert_close(traced.graph_module()(x), model(x))
    tail = traced.extract("<output>", inputs="a")
    for _ in range(2):
        with pytest.raises(ModflowError, match="still needs the model's input 'x'"):
            tail(model.a(x))
    assert_close(tail(model.a(x), x=x), model(x))


def test_a_checked_value_that_comes_from_skipped_weights():
    def body(m, x):
        if (count := int((m.c(x) > 0).sum())) > 100:
            raise ValueError(count)
        return m.a(x) * count

    model = large(body)
    head = modflow.trace(model, SIZE).extract("<output>")
    for x in torch.randn(4, *SIZE):
        assert_close(head(x), model(x))


def test_the_allowance_for_a_gpus_rounding_hides_no_branch(monkeypatch):
    def body(m, x):
        if (largest := int(x.abs().max())) > 100:
            raise ValueError
        return (m.b(m.a(x)) + largest).masked_fill(torch.arange(4) == 0, -1e12)

    monkeypatch.setattr(trials, "_may_vary", torch.is_floating_point)
    tail = modflow.trace(large(body), SIZE).extract("<output>", inputs="a")
    with pytest.raises(ModflowError, match="needs the model's input 'x'"):
        tail(torch.randn(SIZE))


def test_a_true_check_needs_no_values_and_its_trial_leaves_no_trace():
    def body(m, x):
        assert x.abs().max().item() < 1000 and x.isfinite().all()
        return m.norm(m.b(m.a(x)))

    model, seen = large(body, norm=nn.BatchNorm1d(4)).train(), []
    model.b.register_forward_hook(lambda *_: seen.append(1))
    tail = halves(model, "a", mode="train")[1]
    seen.clear()
    tail(torch.randn(SIZE))
    assert (seen, model.norm.num_batches_tracked) == ([1], 1)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_size_that_the_cut_hides_in_any_dimension(dim):
    def body(m, x):
        return m.b(m.a(x.movedim(dim, 0).mean(0)[..., :4])) * x.size(dim)

    model, size = large(body), [6, 5, 7]
    head, tail = halves(model, "a", size=size)
    size[dim] += 5
    x = torch.randn(size)
    assert_close(tail(head(x).detach()), model(x))
    with pytest.raises(ModflowError, match="Pass x= too"):
        tail(head(x).clone())


def test_a_size_that_a_stride_blurs_is_warned_of():
    model = large(lambda m, x: m.b(m.a(x[:, ::2])) * x.size(1))
    tail, x = halves(model, "a", size=(2, 8))[1], torch.randn(2, 8)
    with pytest.warns(UserWarning, match="It is taken to be 2×8"):
        assert_close(tail(model.a(x[:, ::2])), model(x))


class Masking(Net):
    def forward(self, x, mask=None, scale=1.0):
        y = self.c(self.b(self.a(x))) * scale
        return y if mask is None else y * mask


@pytest.mark.parametrize("traced_with", [{}, {"mask": None, "scale": 3.0}])
def test_a_tail_gets_what_its_head_got(traced_with):
    model, x, mask = Masking(None), torch.randn(3, 4), torch.rand(3, 4)
    traced = modflow.trace(model, SIZE, input_kwargs=traced_with)
    head, middle = traced.extract("a"), traced.extract("b", inputs="a")
    tail = traced.extract("<output>", inputs="b")
    assert_close(tail(middle(head(x, mask, 2.0).detach())), model(x, mask, 2.0))
    assert_close(tail(middle(head(x, mask=mask, scale=2.0)), scale=5.0), model(x, mask, 5.0))
    other = halves(Net(chain), "a")[1]
    assert other(head(x, mask)).shape == x.shape


def test_a_layer_that_was_replaced_after_the_trace():
    model, x = large(chain), torch.randn(SIZE)
    traced = modflow.trace(model, SIZE)
    model.b = nn.Sequential(nn.Linear(4, 4))
    head = traced.extract("c")
    assert_close(head(x), model(x))
    assert "b.0.weight" in head.state_dict()


# A usual module


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.ballast = nn.Parameter(torch.ones(4)), nn.Linear(600, 600)
        self.stem, self.side, self.fc = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        self.blocks = nn.Sequential(Residual(), Residual(), Residual())

    def forward(self, x):
        side = self.side(x)
        return self.fc(self.blocks(self.stem(x) + self.shift)), side


@pytest.mark.parametrize("run", ["real", "auto", "shapes"])
@pytest.mark.parametrize(
    ("outputs", "inputs", "expected"),
    [
        ("blocks.0.fc", None, "stem blocks.0.norm blocks.0.fc"),
        (["stem", "blocks.0"], None, "stem blocks.0.norm blocks.0.fc"),
        ("fc", "blocks.1", "blocks.2.norm blocks.2.fc fc"),
        ("blocks.1.fc", "blocks.0", "blocks.1.norm blocks.1.fc"),
    ],
)
def test_the_graph_of_a_part(outputs, inputs, expected, run):
    model = Tower().train()
    part = modflow.trace(model, SIZE, mode="train").extract(outputs, inputs)
    for _ in range(2):  # The second time, the skipped calls are cached.
        graph = modflow.layer_graph(part, SIZE, run=run)
        layers = [node for node, kind in graph.nodes(data="kind") if kind == "layer"]
        assert (layers, graph.unused(), graph.graph["notes"]) == (expected.split(), {}, [])
        assert set(map(">".join, zip(layers, layers[1:], strict=False))) <= edges(graph)  # noqa: RUF007
        assert graph.has_edge(next(iter(graph)), layers[0])
        linears = [each for each in part.modules() if isinstance(each, nn.Linear)]
        assert graph.graph["macs"] == SIZE[0] * sum(each.weight.numel() for each in linears)
        part(torch.randn(SIZE))
    assert all(module.training for module in part._extraction.model.modules())


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # as after any graph break
def test_compiling():
    model, x = Tower().eval(), torch.randn(5, 4)
    head, tail = halves(model, "blocks.1", "fc")
    both = torch.compile(lambda x: tail(head(x * 2)) + 1, backend="aot_eager")
    assert_close(both(x), model(x * 2)[0] + 1)


def test_a_replica_runs_on_its_own_weights():
    model, x = Tower().eval(), torch.randn(5, 4)
    doubled = copy.deepcopy(model)
    for weight in doubled.parameters():
        weight.data *= 2
    traced = modflow.trace(model, SIZE)
    head, tail = (replicated(each, lambda w: w * 2) for each in halves(model, "blocks.1", "fc"))
    assert_close(tail(head(x)), doubled(x)[0])
    tail(head(x)).sum().backward()
    assert model.stem.weight.grad is not None
    replay = traced.graph_module()
    assert_close(replicated(replay, lambda w: w * 2)(x), doubled(x))
    assert_close(replay(x), model(x))


def checkpointed(reentrant):
    run = partial(checkpoint, use_reentrant=reentrant)
    return Net(
        lambda m, x: m.c(run(m.block, m.a(x))),
        block=nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)),
    )


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("cut", ["a", "block.0", "block.1", "block"])
def test_a_cut_and_a_checkpoint(cut, reentrant):
    model, x = checkpointed(reentrant), torch.randn(SIZE)
    traced = modflow.trace(model, SIZE, mode="train")
    head = traced.extract(cut)
    refused = partial(pytest.raises, ModflowError, match="inside an activation checkpoint")
    if reentrant and cut != "a":
        with refused():
            head(x).sum().backward()
        with refused():
            traced.extract("<output>", inputs=cut)
        return
    result = traced.extract("<output>", inputs=cut)(head(x))
    assert_close(result, model(x))
    if cut in ("a", "block"):
        result.sum().backward()
        expected = model(x)
    else:
        with refused():
            result.sum().backward()
        head(x).sum().backward()
        expected = model.block[: int(cut[-1]) + 1](model.a(x))
    gradient, model.a.weight.grad = model.a.weight.grad, None
    expected.sum().backward()
    assert_close(gradient, model.a.weight.grad)


def test_a_part_that_ends_inside_a_closed_layer():
    head = modflow.trace(Tower(), SIZE).extract("blocks.1.norm")
    assert "blocks.1>out" in edges(modflow.layer_graph(head, SIZE, layers=(Residual, nn.Linear)))


def test_an_argument_that_the_head_left_out_has_its_default():
    model, x = Masking(None), torch.randn(SIZE)
    head, tail = halves(model, "a", input_kwargs={"mask": torch.rand(SIZE), "scale": 3.0})
    assert_close(tail(head(x)), model(x))


def test_a_trial_leaves_no_update_in_a_parameter():
    def body(m, x):
        m.steps.data += 1
        assert x.isfinite().all()
        return m.b(m.a(x)) * m.steps

    model = Net(body, steps=nn.Parameter(torch.zeros(())))
    halves(model, "a")[1](torch.randn(SIZE))
    assert model.steps == 1


def test_a_warm_up_on_zeros_settles_nothing():
    tail = halves(large(lambda m, x: m.a(x.mean(1)) * x.size(1)), "a", size=(2, 5, 4))[1]
    tail(torch.zeros(SIZE))
    with pytest.raises(ModflowError, match="Pass x= too"):
        tail(torch.ones(SIZE))


def test_lists_that_a_hook_makes_later_get_no_absent_tensor():
    model, seen = Net(chain), defaultdict(list)
    model.b.register_forward_hook(lambda module, args, y: seen["b"].append(y))
    tail = halves(model, "b")[1]
    seen.clear()
    model(torch.randn(SIZE))
    tail(torch.randn(SIZE))
    assert list(map(type, seen["b"])) == [torch.Tensor]


@pytest.mark.skipif(not hasattr(torch.compiler, "is_exporting"), reason="needs a newer torch")
def test_an_exported_output_is_safe_from_later_writes():
    model, x = Net(lambda m, x: m.b(m.a(x).relu_())), torch.randn(8, 4)
    head = modflow.trace(model, SIZE).extract("a")
    assert_close(torch.export.export(head, (x,)).module()(x), model.a(x))


def initializing(m, x):
    y = m.a(x)
    if not m.is_ready:
        m.gain.data.copy_(1 / y.std(0))
        m.is_ready = True
    return m.b(y * m.gain)


def counting_before_another_branch(m, x):
    m.calls += 1
    y = m.c(x) * m.total.add_(1)
    return m.a(x) * m.calls * m.total if len(x) == 2 else m.a(y) * m.calls


@pytest.mark.parametrize("body", [initializing, counting_before_another_branch])
def test_a_state_changes_once_in_each_call(body):
    members = {"gain": nn.Parameter(torch.ones(4)), "total": nn.Buffer(torch.zeros(()))}
    model = large(body, is_ready=False, calls=0, **members)
    twin, part = copy.deepcopy(model), modflow.trace(model, SIZE).extract("<output>")
    for x in (torch.randn(SIZE), torch.randn(5, 4)):
        assert_close(part(x), twin(x))


def test_an_update_after_the_last_output_is_warned_of():
    def body(m, x):
        y = m.b(x - m.mean)
        m.mean.lerp_(x.mean(0), 0.5)
        return y

    traced = modflow.trace(Net(body, mean=nn.Buffer(torch.zeros(4))), SIZE)
    traced.extract(["b", "<output>"])
    with pytest.warns(UserWarning, match="updates mean after this part's last output"):
        traced.extract("b")


def test_an_attribute_that_is_set_on_a_part():
    block = Net(lambda m, x: m.b(m.a(x) / m.heat), heat=1.0)
    model, x = Net(lambda m, x: m.block(x / m.heat), block=block, heat=1.0), torch.randn(SIZE)
    part = modflow.trace(model, SIZE).extract("block.b")
    part.heat, part.block.heat = 2.0, 4.0
    assert_close(part(x), block.b(block.a(x / 2) / 4))
    assert model.heat == block.heat == 1


@dataclasses.dataclass(slots=True)
class Meter:
    total: object = 0
    count: int = 0


METERS, RECENT, LOCAL = {"a": Meter()}, deque([1, 2], maxlen=2), threading.local()


def log_activation(y):
    METERS["a"].total = METERS["a"].total + y.detach().mean()
    METERS["a"].count += 1
    RECENT.append(y)
    LOCAL.last = y


class Logging(Net):
    average = 0

    def forward(self, x):
        log_activation(y := self.a(x))
        type(self).average = 0.9 * self.average + y.detach().mean()
        return self.c(self.b(y))


@pytest.mark.parametrize(
    "work",
    [
        lambda traced: traced.extract("c", inputs="b")(torch.randn(SIZE)),
        lambda traced: traced.prune(0.5),
        lambda traced: traced.graph_module(),
    ],
)
def test_what_a_helper_function_logs_is_put_back(work):
    def state():
        return [METERS["a"].total, METERS["a"].count, *RECENT, LOCAL.last, Logging.average]

    traced = modflow.trace(Logging(None), SIZE)
    before = state()
    work(traced)
    assert list(map(id, state())) == list(map(id, before))


def test_a_tail_blames_only_the_argument_that_changed():
    class Model(Net):
        def forward(self, x, options=None, log=None):
            (log if log is not None else []).append(1)
            return self.b(self.a(x)) * (options or {}).get("scale", 1)

    model, options, x = Model(None), {"scale": 2}, torch.randn(SIZE)
    head, tail = halves(model, "a")
    assert_close(tail(head(x, options, []), log=[]), model(x, options))


def test_a_logged_value_that_prevents_a_cut_is_named():
    model = Net(chain)
    model.a.register_forward_hook(lambda module, args, y: [].append(y.mean().item()))
    with pytest.raises(ModflowError, match=r"code at test_parts_in_use.py:\d+ reads into Python"):
        halves(model, "b")
