"""`extract` against forward hooks on the model itself."""

import copy
import gc
import io
import threading
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import modflow
from benchmarks.extraction import hooked
from benchmarks.zoo import fingerprint
from modflow import ModflowError
from tests.helpers import (
    SIZE,
    Net,
    Residual,
    large,
    saved_and_loaded,
    tiny_llama,
    torchvision_model,
)

IMAGE = (1, 3, 64, 64)


def chain(m, x):
    return m.c(m.b(m.a(x).relu()))


def by_sign(m, x):
    return m.c(m.a(x) if x.sum() > 0 else m.b(x))


def by_batch(m, x):
    y, z = m.a(x), m.b(x)
    return m.c(y if len(x) == 2 else z)


def owners(module):
    return {name.rpartition(".")[0] for name in module.state_dict()}


@pytest.fixture(scope="module")
def resnet():
    model = torchvision_model("resnet18").eval()
    return model, modflow.trace(model, IMAGE)


@pytest.mark.parametrize("size", [IMAGE, (3, 3, 64, 64), (2, 3, 97, 50)])
def test_a_head_and_a_tail_make_resnet(resnet, size):
    model, traced = resnet
    before, x = fingerprint(model), torch.randn(size)
    head, tail = traced.extract("layer3"), traced.extract("fc", inputs="layer3")
    assert_close(head(x), hooked(model, "layer3", (x,)))
    for _ in range(2):  # the second call uses what the first remembered
        assert_close(tail(head(x).clone()), model(x))
    assert [*head.state_dict(), *tail.state_dict()] == list(model.state_dict())
    assert all(weight is model.get_parameter(name) for name, weight in tail.named_parameters())
    assert fingerprint(model) == before


def test_a_list_gives_a_dict_that_later_writes_do_not_spoil(resnet):
    model, traced = resnet
    names, x = ["layer2.0.relu:2", "bn1", "layer1.0.bn2", "layer2.0.relu:1"], torch.randn(IMAGE)
    found = traced.extract(names)(x)
    assert list(found) == names
    assert_close(found, {name: hooked(model, name, (x,)) for name in names})
    assert found["bn1"].min() < 0


def test_a_tail_does_not_write_to_what_it_is_given(resnet):
    model, traced = resnet
    features = traced.extract("bn1")(x := torch.randn(IMAGE))
    before = features.clone()
    assert_close(traced.extract("<output>", inputs="bn1")(features), model(x))
    assert torch.equal(features, before)


def test_a_skip_is_named_with_the_cuts_that_would_do(resnet):
    model, traced = resnet
    with pytest.raises(ModflowError, match=r"needs 'layer1'.*'layer1' or 'layer2.0'") as caught:
        traced.extract("fc", inputs="layer2.0.conv1")
    assert "inputs=['layer2.0.conv1', 'layer1']" in str(caught.value)
    both, x = ["layer2.0.conv1", "layer1"], torch.randn(2, *IMAGE[1:])
    found, tail = traced.extract(both)(x), traced.extract("fc", inputs=both)
    for result in (tail(found), tail(**found), tail(*found.values())):
        assert_close(result, model(x))


def test_a_parallel_branch_is_neither_held_nor_computed(resnet):
    model, traced = resnet
    head, x = traced.extract("layer2.0.downsample"), torch.randn(IMAGE)
    assert {name for name in owners(head) if "layer2" in name} == {
        "layer2.0.downsample.0",
        "layer2.0.downsample.1",
    }
    assert_close(saved_and_loaded(head)(x), hooked(model, "layer2.0.downsample", (x,)))


def test_nothing_runs_after_the_last_output():
    ran = []
    model = large(lambda m, x: (y := m.a(x), ran.append(1), m.b(y))[2])
    head = modflow.trace(model, SIZE).extract("a")
    ran.clear()
    head(torch.randn(SIZE))
    assert not ran and owners(head) == {"a"}


def test_the_other_weights_are_freed_and_not_saved():
    model = torchvision_model("resnet18")
    head, last = modflow.trace(model, IMAGE).extract("layer1"), weakref.ref(model.fc.weight)
    del model
    gc.collect()
    torch.save(head, file := io.BytesIO())
    assert last() is None and file.tell() < 1.5 * 4 * sum(p.numel() for p in head.parameters())


@pytest.mark.parametrize("clone", [lambda module: module, copy.deepcopy, saved_and_loaded])
def test_a_head_takes_the_other_branch(clone):
    model = large(by_sign)
    head = clone(modflow.trace(model, input_data=torch.ones(SIZE)).extract("c"))
    assert {"a", "b", "c"} <= owners(head)
    for x in (torch.ones(SIZE), -torch.ones(3, 4)):
        assert_close(head(x), model(x))


def test_weights_that_prove_needed_are_taken_from_the_model():
    model, x = large(by_batch), torch.randn(5, 4)
    head = modflow.trace(model, SIZE).extract("c")
    apart = copy.deepcopy(head)
    assert owners(head) == {"a", "c"}
    assert_close(head(x), model(x))
    assert owners(head) == {"a", "b", "c"} and head.b.weight is model.b.weight
    with pytest.raises(ModflowError, match=r"needs b\.weight, b\.bias, which this module does not"):
        apart(x)


def test_an_output_that_does_not_run_for_an_input():
    head = modflow.trace(large(by_sign), input_data=torch.ones(SIZE)).extract("a")
    with pytest.raises(ModflowError, match="'a' did not run for this input"):
        head(-torch.ones(SIZE))


def test_a_model_that_catches_everything_still_stops():
    def body(m, x):
        try:
            return m.b(m.a(x))
        except Exception:
            return m.c(x)

    model, x = large(body), torch.randn(SIZE)
    assert_close(modflow.trace(model, SIZE).extract("a")(x), model.a(x))


def test_training_gives_the_models_gradients_and_statistics():
    blocks = [nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), Residual(), nn.BatchNorm1d(4)]
    model, x = nn.Sequential(*blocks).eval(), torch.randn(8, 4)
    twin, traced = copy.deepcopy(model).train(), modflow.trace(model, SIZE)
    parts = nn.Sequential(traced.extract("2"), traced.extract("4", inputs="2")).train()
    assert not any(module.training for module in model.modules())
    for module in (parts, twin):
        torch.manual_seed(0)
        module(x).pow(3).sum().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert_close(model.state_dict(), twin.state_dict())
    assert_close(parts.eval()(x), twin.eval()(x))


class Merging(nn.Linear):
    merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -1 if mode else 1
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x.sum(-1, keepdim=True))


def test_a_train_that_merges_weights_does_not_reach_the_model():
    model, x = Net(chain, "bc", a=Merging(4, 4)), torch.randn(SIZE)
    before, traced = fingerprint(model), modflow.trace(model, SIZE)
    with pytest.warns(UserWarning, match=r"writes to a\.weight"):
        head = traced.extract("c")
    for part in (head.train().eval(), traced.graph_module()):
        assert_close(part(x), model(x))
    assert fingerprint(model) == before


@pytest.mark.parametrize("clone", [copy.deepcopy, saved_and_loaded, lambda module: module])
def test_copying_and_casting_leave_the_model_alone(resnet, clone):
    model, traced = resnet
    before, x = fingerprint(model), torch.randn(2, *IMAGE[1:])
    head, tail = traced.extract("layer3.0"), traced.extract("fc", inputs="layer3.0")
    head, tail = clone(head).to(torch.float64), clone(tail).double()
    assert_close(tail(head(x.double())), copy.deepcopy(model).double()(x.double()))
    assert fingerprint(model) == before


def test_layers_can_be_hooked_and_replaced(resnet):
    model, traced = resnet
    tail, seen = traced.extract("<output>", inputs="layer4.0"), []
    tail.fc = nn.Identity()
    tail.get_submodule("layer4.1").register_forward_hook(lambda *call: seen.append(call[2]))
    x = torch.randn(IMAGE)
    assert_close(tail(hooked(model, "layer4.0", (x,))), seen[0].mean((2, 3)))


def test_a_hook_that_changes_a_result_counts_once():
    model, x = large(chain), torch.randn(SIZE)
    model.b.register_forward_hook(lambda module, args, result: result * 3)
    traced = modflow.trace(model, SIZE)
    assert_close(features := traced.extract("b")(x), hooked(model, "b", (x,)))
    assert_close(traced.extract("c", inputs="b")(features), model(x))


def test_closures_and_bound_methods_reach_the_copy():
    model, x = large(lambda m, x: m.c(m.second(m.first(x)))), torch.randn(SIZE)
    model.first, model.second = lambda x: model.a(x), model.b.forward
    traced = modflow.trace(model, SIZE)
    assert_close(traced.extract(["a", "b"])(x), {"a": model.a(x), "b": model.b(model.a(x))})


def test_a_module_that_is_called_on_both_sides_of_the_cut():
    model, x = large(lambda m, x: m.b(m.a(m.a(m.a(x))))), torch.randn(3, 4)
    traced = modflow.trace(model, SIZE)
    assert_close(features := traced.extract("a:2")(x), model.a(model.a(x)))
    assert_close(traced.extract("b", inputs="a:2")(features), model(x))


def test_ops_and_functional_calls_are_nodes_too():
    def body(m, x):
        joined = torch.cat([m.a(x + 1), m.b(x)]) + 1
        return m.c(joined) * m.d(joined), joined @ m.e.weight.T

    model, x = large(body, "abcde"), torch.randn(3, 4)
    traced = modflow.trace(model, SIZE)
    graph = traced.layer_graph()
    nodes = [n for n, kind in graph.nodes(data="kind") if kind in ("op", "layer", "output")]
    found = traced.extract(nodes)(x)
    assert_close((found["<output:0>"], found["e"]), model(x))
    for node in set(nodes) - {*"abcde", "<output:0>", "<output:1>"}:
        assert list(found[node].shape) == [6, 4]


def test_a_tail_asks_for_the_input_that_it_needs():
    model, x = large(lambda m, x: m.b(m.a(x)) + x), torch.randn(3, 4)
    tail = modflow.trace(model, SIZE).extract("<output>", inputs="a")
    assert_close(tail(model.a(x), x=x), model(x))
    with pytest.raises(ModflowError, match=r"needs the model's input 'x'\. Pass it by keyword"):
        tail(model.a(x))


def test_a_branch_before_the_cut_is_not_assumed():
    def body(m, x):
        sign = 1 if x.sum() > 0 else -1
        return m.b(m.a(x)) * sign

    model, x = large(body), -torch.ones(SIZE)
    tail = modflow.trace(model, input_data=-x).extract("<output>", inputs="a")
    assert_close(tail(model.a(x), x=x), model(x))
    with pytest.raises(ModflowError, match=r"input 'x' at test_extract\.py"):
        tail(model.a(x))


def test_what_was_drawn_before_the_cut_is_not_drawn_again():
    def body(m, x):
        noise = torch.rand(4)
        return m.b(m.a(x + noise)) - noise

    with pytest.raises(ModflowError, match=r"leaves out a skip: .* also needs random numbers"):
        modflow.trace(large(body), SIZE).extract("<output>", inputs="a")


@pytest.mark.parametrize("has_default_device", [False, True])
def test_a_check_before_the_cut_needs_no_values(has_default_device):
    def body(m, x):
        assert x.isfinite().all()
        return m.b(m.a(x))

    model, x = large(body), torch.randn(SIZE)
    with x.device if has_default_device else nullcontext():
        assert_close(modflow.trace(model, SIZE).extract("b", inputs="a")(model.a(x)), model(x))


def test_a_skipped_write_never_reaches_a_result():
    def body(m, x):
        filled = torch.zeros(len(x), 4)
        view = filled.view(-1, 4)
        filled[:] = x
        y = m.b(m.a(x))
        return y if len(x) == 2 else y + view

    model = large(body)
    tail = modflow.trace(model, SIZE).extract("<output>", inputs="a")
    assert_close(tail(model.a(x := torch.randn(SIZE))), model(x))
    with pytest.raises(ModflowError, match="needs the model's input 'x'"):
        tail(torch.randn(3, 4))


def test_a_tail_that_reads_no_size_takes_any():
    model = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Identity(), nn.Conv2d(4, 2, 1))
    tail, x = modflow.trace(model, (1, 3, 16, 16)).extract("2", inputs="0"), torch.randn(1, 3, 9, 9)
    assert_close(tail(model[0](x)), model(x))


def test_a_size_that_a_stride_hides_is_not_guessed():
    def body(m, x):
        size = x.shape[2:]
        return nn.functional.interpolate(m.b(m.a(x)), size)

    model = large(body, "", a=nn.Conv2d(3, 4, 4, 4), b=nn.Conv2d(4, 2, 1))
    tail = modflow.trace(model, (1, 3, 16, 16)).extract("<output>", inputs="a")
    with pytest.warns(UserWarning, match="It is taken to be 5×3×16×16"):
        assert_close(tail(model.a(x := torch.randn(5, 3, 16, 16))), model(x))
    assert_close(tail(model.a(x := torch.randn(1, 3, 26, 26)), x=x), model(x))
    with pytest.raises(ModflowError, match="Pass x= too"):
        tail(model.a(x))


def test_a_size_that_the_cut_does_not_show_at_all():
    def body(m, x):
        return m.b(m.a(nn.functional.interpolate(x, (4, 4)))) * x.shape[-1]

    model, x = large(body), torch.randn(1, 3, 20, 20)
    traced = modflow.trace(model, (1, 3, 8, 8))
    features, tail = traced.extract("a")(x), traced.extract("<output>", inputs="a")
    assert_close(tail(features), model(x))
    assert_close(tail(features.clone(), x=x), model(x))
    with pytest.raises(ModflowError, match=r"cannot be inferred .*\. Pass x= too"):
        tail(features.clone())
    probe = traced.extract("b", inputs="a")
    assert_close(probe(features.clone()), model.b(features))


@pytest.mark.parametrize("size", [(2, 8), (3, 8), (1, 13)])
def test_a_transformer_with_another_length_and_mask(size):
    model, ids, mask = tiny_llama(), torch.randint(96, size), torch.ones(size, dtype=torch.long)
    example = {"input_ids": torch.randint(96, (2, 8)), "attention_mask": torch.ones(2, 8).long()}
    traced = modflow.trace(model, input_data=example, run="shapes")
    head = saved_and_loaded(traced.extract("model.layers.0"))
    tail = saved_and_loaded(traced.extract("<output:logits>", inputs="model.layers.0"))
    mask[0, :3] = 0
    features = head(ids, attention_mask=mask).clone()
    assert_close(tail(features, attention_mask=mask), model(ids, attention_mask=mask).logits)
    assert not any("layers.0" in name or "embed" in name for name in tail.state_dict())
    with pytest.raises(ModflowError, match="'attention_mask'"):
        tail(features)


def test_a_transformer_without_a_mask_needs_no_keyword():
    model, ids = tiny_llama(), torch.randint(96, (3, 11))
    traced = modflow.trace(model, (1, 8))
    features = traced.extract("model.layers.0")(ids).clone()
    assert_close(traced.extract("lm_head", inputs="model.layers.0")(features), model(ids).logits)


def test_a_wrong_guess_of_a_size_gives_no_kernel_a_bad_index():
    """On a GPU that would end the process's use of the device."""

    class Masking(Net):
        def forward(self, x, mask):
            try:
                picked = mask[torch.arange(len(x), device=mask.device)]
            except IndexError as error:
                errors.append(str(error))
                raise
            return self.b(self.a(x.sum(0)) * picked.sum())

    model, errors = Masking(None), []
    traced = modflow.trace(model, input_data=(torch.randn(5, 4), torch.ones(6)))
    with pytest.raises(ModflowError, match="No size of the model's input was found"):
        traced.extract("b", inputs="a")(torch.randn(4), mask=torch.ones(2))
    assert errors and all(each.startswith("indices 0 to") for each in errors)


@pytest.mark.parametrize(
    "crop", [lambda x: x[:, 1:], lambda x: x[:, ::2], lambda x: x[:, torch.arange(3)]]
)
def test_checking_indices_does_not_count_as_reading_a_size(crop):
    model, y = large(lambda m, x: m.c(m.b(m.a(crop(x))))), torch.randn(3, 6, 4)
    assert_close(modflow.trace(model, (2, 5, 4)).extract("c", inputs="b")(y), model.c(y))


def test_a_part_lists_the_modules_that_act_only_in_another_mode():
    class Noise(nn.Module):
        def forward(self, x):
            return x + torch.rand_like(x) if self.training else x

    def body(m, x):
        return m.late(m.c(m.b(m.noise(nn.functional.dropout(m.a(x), m.rate.p, m.training)))))

    model = large(body, noise=Noise(), rate=nn.Dropout(), late=Noise())
    part = modflow.trace(model, SIZE).extract("b")
    assert [name for name, _ in part.named_children()] == ["a", "b", "noise", "rate"]


def test_a_part_lists_no_idle_module_from_outside_it():
    model = nn.Sequential(*(nn.Identity() if at % 2 else nn.Linear(4, 4) for at in range(5)))
    traced = modflow.trace(model, SIZE)
    for names, expected in ((["0"], "0"), (["2", "1"], "2"), (["4", "0"], "1234")):
        assert "".join(dict(traced.extract(*names).named_children())) == expected
    model = large(lambda m, x: m.b(m.a(x)), loss=nn.MSELoss())
    assert not hasattr(modflow.trace(model, SIZE).extract("a"), "loss")


def test_a_part_with_a_scripted_module_takes_a_weight_for_another_branch():
    def body(m, x):
        y = m.a(x)
        return m.c(m.s(x + y if len(x) > 2 else x))

    model, x = large(body, s=torch.jit.script(nn.Linear(4, 4))), torch.randn(3, 4)
    assert_close(modflow.trace(model, SIZE).extract("c")(x), model(x))


@pytest.mark.parametrize("standalone", [False, True])
@pytest.mark.parametrize("flattens", [False, True])
def test_an_rnn_on_either_side_of_the_cut(flattens, standalone):
    """On CUDA, an RNN warns unless its weights lie in one block, and asks for their addresses."""

    def body(m, x):
        if flattens:
            m.first.flatten_parameters(), m.second.flatten_parameters()
        return m.c(m.second(m.b(m.first(x)[0]))[0])

    model, x = large(body, first=nn.LSTM(4, 4), second=nn.GRU(4, 4)), torch.randn(3, 4)
    traced = modflow.trace(model, SIZE)
    head, tail = (traced.extract(*at, standalone=standalone) for at in (["b"], ["c", "b"]))
    assert_close(tail(head(x)), model(x))
    assert not any("first" in name for name in tail.state_dict())
    assert_close(tail.double()(head.double()(x.double())).float(), model(x))
    assert_close(tail.float()(head.float()(x)), model(x))


def test_recurrent_scripted_and_symbolic_models():
    parts = {"a": nn.LSTM(4, 4), "b": torch.jit.script(nn.Linear(4, 4))}
    model, x = Net(lambda m, x: m.c(m.b(m.a(x)[0])), "c", **parts).eval(), torch.randn(3, 4)
    traced = modflow.trace(model, SIZE)
    for cut in "ab":
        head, tail = traced.extract(cut), traced.extract("c", inputs=cut)
        assert_close(tail(head(x)), model(x))
        assert_close(tail.double()(head.double()(x.double())).float(), model(x))
    assert_close(modflow.trace(model := Net(chain)).extract("c")(x), model(x))


def test_an_extracted_module_can_be_traced_and_run_in_threads(resnet):
    model, traced = resnet
    head, results = traced.extract("layer2.0"), {}
    assert len(modflow.layer_graph(head, IMAGE).find(nn.Conv2d)) == 8
    inputs = [torch.randn(IMAGE) for _ in range(4)]
    work = lambda at: results.update({at: head(inputs[at])})  # noqa: E731
    threads = [threading.Thread(target=work, args=(at,)) for at in range(4)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert_close(results, {at: hooked(model, "layer2.0", (x,)) for at, x in enumerate(inputs)})


@pytest.mark.parametrize(
    ("outputs", "inputs", "message"),
    [
        ("blocks.O", None, "no node or module 'blocks.O'. Did you mean 'blocks.0'"),
        ("blocks", None, "never called itself. Name a call inside it: blocks.0"),
        ("ballast", None, "did not run in the trace"),
        ("a:3", None, "no call number 3: the trace has 1"),
        ("<input:x>", None, "the model's own input"),
        ([], None, "outputs is empty"),
        (3, None, "by a string"),
        ("a", "blocks.0", "'blocks.0' does not feed 'a'"),
    ],
)
def test_bad_names(outputs, inputs, message):
    model = large(lambda m, x: m.blocks[0](m.a(x)), blocks=nn.ModuleList([nn.Linear(4, 4)]))
    with pytest.raises(ModflowError, match=message):
        modflow.trace(model, SIZE).extract(outputs, inputs)


def test_bad_arguments_to_a_tail():
    tail, x = modflow.trace(large(chain), SIZE).extract("c", inputs="a"), torch.randn(SIZE)
    with pytest.raises(ModflowError, match="takes 1 result, of a, and got 2"):
        tail(x, x)
    with pytest.raises(ModflowError, match="Pass its whole result"):
        tail((x, x))


def test_what_cannot_be_copied_is_refused():
    head = modflow.trace(large(chain), SIZE).extract("b")
    for model, advice in (
        (head, "underlying model"),
        (nn.Sequential(nn.LazyLinear(2)), "once first"),
    ):
        with pytest.raises(ModflowError, match=advice):
            modflow.trace(model, SIZE).extract("<output>")


@pytest.mark.skipif(not hasattr(torch.compiler, "is_exporting"), reason="torch cannot tell")
def test_a_head_can_be_exported(resnet):
    model, traced = resnet
    exported = torch.export.export(traced.extract("layer2.0"), (x := torch.randn(IMAGE),))
    assert_close(exported.module()(x), hooked(model, "layer2.0", (x,)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.on_cpu
def test_a_quantized_model():
    from torch.ao import quantization

    layers = [nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)]
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    model.qconfig = quantization.default_qconfig
    (model := quantization.prepare(model))(x := torch.randn(3, 4))
    traced = modflow.trace(model := quantization.convert(model), SIZE)
    assert_close(traced.extract("4", inputs="1")(traced.extract("1")(x)), model(x))
