import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import modflow
from benchmarks import oracle

ROOT = Path(__file__).parent.parent
SIZE = (2, 4)


class Net(nn.Module):
    """A model from a function `(self, x)`. Each letter of `linears` is a 4-to-4 layer."""

    def __init__(self, body, linears="abc", **members):
        super().__init__()
        self.body = body
        for name in linears:
            setattr(self, name, nn.Linear(4, 4))
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.body(self, x)


def large(body, linears="abc", **members):
    """Enough weights for `auto` to skip the arithmetic."""
    return Net(body, linears, ballast=nn.Linear(600, 600), **members).eval()


class Residual(nn.Module):
    def __init__(self, width=4, act=None):
        super().__init__()
        self.norm, self.fc, self.act = (
            nn.LayerNorm(width),
            nn.Linear(width, width),
            act or nn.ReLU(),
        )

    def forward(self, x):
        return x + self.act(self.fc(self.norm(x)))


def changed_blocks():
    """The diff of six blocks: another activation, a lost norm, a frozen layer and a new head."""
    old, new = (nn.Sequential(*(Residual() for _ in range(6))) for _ in range(2))
    new[1].act, new[3].norm = nn.Tanh(), nn.Identity()
    new[4].fc.requires_grad_(False)
    return modflow.diff(*(modflow.layer_graph(x, SIZE) for x in (old, new.append(nn.Linear(4, 4)))))


def edges(graph):
    """As "x>a a>b b>out"."""

    def short(node):
        return node.replace("<input:", "").replace("<output", "out").replace(">", "")

    return {f"{short(source)}>{short(target)}" for source, target in graph.edges}


def contents(graph):
    return list(graph.nodes(data=True)), list(graph.edges(data=True))


def check(model, expected, x=None, *, runs=("real", "shapes"), notes=0, replay=True, **options):
    """The unreduced edges are these however the model is run, and the trace replays."""
    x = torch.randn(SIZE) if x is None else x
    graphs = [
        modflow.layer_graph(model, input_data=(x,), reduce=False, run=run, **options)
        for run in runs
    ]
    for graph in graphs:
        assert edges(graph) == set(expected.split()), graph.graph["run"]
        assert len(graph.graph["notes"]) == notes, graph.graph["notes"]
        if graph.graph["run"] != "symbolic":
            assert contents(graph) == contents(graphs[0])
    for run in runs if replay else ():
        traced = modflow.trace(model, input_data=(x,), run=run, **options)
        traced.graph.lint()
        assert (
            oracle.replay_mismatch(model.eval(), oracle.bare(traced.graph_module()), (x,)) is None
        )
    return graphs[0]


def cases(by_name, on_cpu):
    """Return a dict's values as test parameters. Those named in `on_cpu` ignore `--device`."""
    marks = dict.fromkeys(on_cpu, pytest.mark.on_cpu)
    return [pytest.param(x, id=name, marks=marks.get(name, ())) for name, x in by_name.items()]


def python(*arguments, **options):
    options = {"capture_output": True, "text": True, "timeout": 240, "cwd": ROOT, **options}
    return subprocess.run([sys.executable, *map(str, arguments)], **options)


def torchvision_model(name, **options):
    return pytest.importorskip("torchvision").models.get_model(name, **options)


def torchvision_graph(name):
    with torch.device("meta"):
        model = torchvision_model(name, **{"init_weights": False} if name == "googlenet" else {})
    return modflow.layer_graph(model, (1, 3, 224, 224))


def dense(count):
    """Each layer reads all before it, and no two are alike."""

    def body(m, x):
        for layer in m.layers:
            x = torch.cat([x, layer(x)], 1)
        return x

    return Net(body, "", layers=nn.ModuleList(nn.Linear(4 + at, 1) for at in range(count)))


def weightless(class_name, **settings):
    cls = getattr(pytest.importorskip("transformers"), class_name)
    with torch.device("meta"):
        return cls(cls.config_class(**settings))


def tiny_llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    return transformers.LlamaForCausalLM(config).eval()


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


HOSTILE = "a\"b'c<b>&amp;</script><script>alert(1)</script>[red]{{data}}|`#;\\N\n\x1b[31m\0"


def hostile_graph():
    class Chatty(nn.Linear):
        def extra_repr(self):
            return HOSTILE

    model = nn.Sequential()
    model.add_module(HOSTILE, Chatty(4, 4))
    model.add_module("end" + HOSTILE, nn.Sequential(Chatty(4, 4), nn.LayerNorm(4)))
    return modflow.layer_graph(model, SIZE)


def replicated(module, change):
    """A replica as `DataParallel` makes it, with `change` in place of the copy to another GPU."""
    replica = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        setattr(replica, name, replicated(child, change))
    for name, weight in module._parameters.items():
        setattr(replica, name, None if weight is None else change(weight))
    return replica
