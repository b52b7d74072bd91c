"""Bad input, failures in `forward`, and limits."""

import sys

import pytest
import torch
from torch import nn

import modflow
from tests.helpers import SIZE, Net, Residual, edges, python

LINEAR = nn.Linear(4, 4)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("resnet", {}, "must be a torch.nn.Module, not a str"),
        (nn.Linear, {}, r"is a class.*Linear\(\.\.\.\)"),
        (LINEAR.state_dict(), {}, "state_dict"),
        (LINEAR, {"input_size": (1, -4)}, "is no shape"),
        (LINEAR, {"input_size": (None, 4)}, "is no shape"),
        (LINEAR, {"input_size": (1, 4.0)}, "is no shape"),
        (LINEAR, {"input_size": "1,4"}, "is no shape"),
        (LINEAR, {"input_size": 4}, "is no shape"),
        (LINEAR, {"input_size": [(1, 4), 3]}, "is no shape"),
        (LINEAR, {"input_size": torch.ones(4)}, "input_data="),
        (LINEAR, {"input_size": (1, 5)}, r"shape \(1, 5\)(.|\n)*batch dimension"),
        (LINEAR, {"input_size": [SIZE, SIZE]}, r"forward takes \(input\): too many"),
        (LINEAR, {"input_size": {"inptu": SIZE}}, r"forward takes \(input\)"),
        (LINEAR, {"input_size": SIZE, "input_data": torch.ones(4)}, "not both"),
        (LINEAR, {"input_size": SIZE, "input_kwargs": {"input": 1}}, "both by position"),
        (LINEAR, {"input_kwargs": [1]}, "must be a mapping"),
        (LINEAR, {"input_data": {0: 1}}, r"input_data=\(batch,\)"),
        (LINEAR, {"input_size": SIZE, "dtypes": "flaot"}, "Did you mean 'float'"),
        (LINEAR, {"input_size": SIZE, "dtypes": ["float"] * 2}, "2 entries for 1"),
        (LINEAR, {"input_size": SIZE, "dtypes": {"y": "float"}}, "the inputs are input"),
        (LINEAR, {"fold": "exakt"}, "Did you mean 'exact'"),
        (LINEAR, {"mode": "training"}, "Did you mean 'train'"),
        (LINEAR, {"run": "shape"}, "Did you mean 'shapes'"),
        (LINEAR, {"run": "real"}, "needs an example input"),
        (LINEAR, {"layers": "leaves"}, "Did you mean 'leaf'"),
        (LINEAR, {"layers": ("Linear",)}, "a tuple of classes"),
        (LINEAR, {"layers": lambda module: True}, r"\(path, module\)"),
        (LINEAR, {"depth": -1}, "whole number"),
        (LINEAR, {"reduce": "no"}, "True or False"),
        (LINEAR, {"limits": {"edge": 5}}, "Did you mean 'edges'"),
        (LINEAR, {"limits": {"ops": 0}}, "whole number"),
        (nn.Linear(4, 4, device="meta"), {"input_size": SIZE, "run": "real"}, "meta device"),
        (Net(lambda m, x: m.a(x) if x.sum() > 0 else x), {}, r"layer_graph\(model, input_size="),
        (Net(lambda m, x: modflow.layer_graph(m.a)), {"input_size": SIZE}, "from the forward"),
    ],
)
def test_bad_input(model, options, message):
    with pytest.raises(modflow.ModflowError, match=message):
        modflow.layer_graph(model, **options)


@pytest.mark.parametrize("run", ["auto", "real", "shapes"])
def test_a_failure_says_where_and_keeps_the_graph_so_far(run):
    def body(self, x):
        return self.wrong(self.a(x))

    model = nn.Sequential(nn.Linear(4, 4), Net(body, wrong=nn.Linear(3, 3)))
    with pytest.raises(modflow.TraceError) as caught:
        modflow.layer_graph(model, SIZE, run=run)
    message = str(caught.value)
    assert message.startswith("1.wrong (Linear) failed on an input of shape (2, 4)")
    assert f"test_errors.py:{body.__code__.co_firstlineno + 1}, in body" in message
    assert isinstance(caught.value.__cause__, RuntimeError)
    assert edges(caught.value.partial) == {"input>0", "0>1.a"}
    assert "the trace stopped in 1.wrong" in str(caught.value.partial)


def endless(self, x):
    while True:
        try:
            x = x + 1
        except Exception:
            continue


def test_the_limit_on_ops():
    with pytest.raises(modflow.LimitError, match=r"limits=\{'ops': 1_000\}") as caught:
        modflow.layer_graph(Net(endless), SIZE, limits={"ops": 100})
    assert "<input:x>" in caught.value.partial


def test_the_limit_on_edges_can_be_raised():
    graph = modflow.layer_graph(
        nn.Sequential(*(Residual() for _ in range(20))), SIZE, limits={"edges": 50}
    )
    with pytest.raises(modflow.LimitError, match="'edges'"):
        graph.view(reduce=False)
    assert graph.view(reduce=False, limits={"edges": 251}).number_of_edges() == 251


def reading_shapes(self, x):
    while x.shape[0]:
        pass


def doubling(self, x):
    while True:
        x = self.a(torch.cat([x, x]))


def appending(self, x):
    while True:
        x = torch.cat([x, x[-1:]])


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
@pytest.mark.parametrize(
    ("model", "size", "limit"),
    [
        ("Net(endless)", (1,), "ops"),
        ("Net(reading_shapes)", (1,), "ops"),
        ("Net(doubling)", (2, 4), "growth_bytes"),
        ("large(doubling)", (2, 4), "growth_bytes"),
        ("Net(appending)", (2, 1000), "growth_bytes"),
        ("nn.Conv2d(3, 3, 1)", (1, 3, 224224, 224224), "input_bytes"),
        ("nn.Sequential(*(Residual() for _ in range(2500)))", (4,), "edges"),
    ],
)
def test_the_default_limits_refuse_within_a_cap_on_memory(model, size, limit):
    script = f"""
import resource, modflow
from tests.helpers import large
from tests.test_errors import *
model = {model}
held = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (held + 2**30,) * 2)
try:
    modflow.layer_graph(model, {size}, reduce=False)
except modflow.LimitError as error:
    print(error)
"""
    done = python("-c", script)
    assert f"limits={{'{limit}'" in done.stdout, done.stderr


def test_150_nested_modules(tmp_path):
    model = nn.Linear(4, 4)
    for _ in range(150):
        model = Net(lambda m, x: m.inner(m.a(x)), "a", inner=model)
    limit = sys.getrecursionlimit()
    graph = modflow.layer_graph(model, SIZE)
    assert (len(graph), sys.getrecursionlimit()) == (153, limit)
    assert all(graph.to_text(style) for style in ("flow", "tree", "modules"))
    for suffix in ("json", "html", "dot", "mmd"):
        graph.save(tmp_path / f"net.{suffix}")
