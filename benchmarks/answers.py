"""Act on each answer, over the zoo: python -m benchmarks.answers [GLOB ...]

The checks use torch alone, on answers from a graph that was saved and loaded again. Each gives how
many things it tried, and raises AssertionError if one was wrong. Exits with 1 if any was.
"""

import argparse
import functools
import math
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatch
from itertools import chain
from pathlib import Path

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import fusion
from torch.utils.flop_counter import FlopCounterMode

import modflow
from benchmarks import catalog, oracle
from benchmarks.isolation import alone

VIEWS = (
    {"depth": 1},
    {"depth": 2, "fold": "joins"},
    {"fold": "none"},
    {"fold": "merge", "roll": True},
)


class Subject:
    """A model with its example, and its graph as a user would load it."""

    def __init__(self, model, args, kwargs):
        self.model, self.args, self.kwargs = model, args, kwargs
        with tempfile.TemporaryDirectory() as folder:
            self.trace().save(path := Path(folder) / "graph.json")
            self.graph = modflow.load(path)

    def trace(self, **options):
        return modflow.layer_graph(
            self.model, input_data=self.args, input_kwargs=self.kwargs, **options
        )

    def outputs(self):
        torch.manual_seed(0)
        found = oracle.tensors(self.model(*self.args, **self.kwargs))
        return [tensor for tensor in found if tensor.is_floating_point()]

    @contextmanager
    def keeping_outputs(self):
        """Whatever is done to the model inside must not change its outputs, and is undone."""
        state = {name: held.clone() for name, held in self.model.state_dict().items()}
        children = [(module, dict(module._modules)) for module in self.model.modules()]
        try:
            with torch.no_grad():
                before = self.outputs()
                yield
                for old, new in zip(before, self.outputs(), strict=True):
                    assert old.shape == new.shape, "an output has another shape"
                    old, new = old.nan_to_num(0, 0, 0), new.nan_to_num(0, 0, 0)
                    error = (new - old).norm() / (old.norm() + 1e-20)
                    assert error < 1e-2, f"an output changed by {error:.1e} of its size"
        finally:
            for module, table in children:
                module._modules.update(table)
            for name, held in self.model.state_dict().items():
                held.copy_(state[name])

    def survives_rounding(self):
        """Whether the outputs can judge a change. A detector that ranks tied scores cannot."""
        try:
            with self.keeping_outputs():
                for weight in self.model.parameters():
                    weight *= 1 + 1e-6
        except AssertionError:
            return False
        return True


def costs(subject):
    graph = subject.graph
    for options in ({}, *VIEWS):
        in_nodes = sum(macs for _, macs in graph.view(**options).nodes(data="macs"))
        assert in_nodes == graph.graph["macs"], f"the nodes of the view {options} do not add up"
    held = sum(weight.nbytes for weight in subject.model.parameters())
    assert graph.graph["weight_bytes"] == held, "the bytes of the weights differ"
    counted, missed = counted_macs(subject)
    if missed:
        assert graph.graph["macs"] >= counted, f"fewer than the counter found, without {missed}"
        return 0
    assert graph.graph["macs"] == counted, f"{graph.graph['macs']:,} MACs, not {counted:,}"
    return 1


def counted_macs(subject):
    """Half of what torch's counter finds, and the products that it has no formula for."""

    class Products(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            name = func.overloadpacket.__name__
            if name in ("mv", "addmv", "dot") or "rnn" in name or "grouped_mm" in name:
                missed.update({name} - {op.__name__ for op in counter.flop_registry})
            return func(*args, **(kwargs or {}))

    missed, counter = set(), FlopCounterMode(display=False)
    was_fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            torch.no_grad(),
            sdpa_kernel(SDPBackend.MATH),
            frozen(subject.model),
            counter,
            Products(),
        ):
            subject.outputs()
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)
    return counter.get_total_flops() // 2, missed


@contextmanager
def frozen(model, names=None):
    weights = model.parameters() if names is None else map(model.get_parameter, names)
    weights = [weight for weight in weights if weight.requires_grad]
    try:
        yield [weight.requires_grad_(False) for weight in weights]
    finally:
        for weight in weights:
            weight.requires_grad_()


def chains(subject):
    model = subject.model
    firsts = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.Linear)
    pairs = subject.graph.chains(firsts, (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d))
    if not pairs:
        return 0
    with torch.no_grad():
        for _, path in pairs:  # as they are made, norms change nothing
            norm = model.get_submodule(path)
            norm.running_mean.normal_(0, 0.1), norm.running_var.uniform_(0.8, 1.2)
    if not subject.survives_rounding():
        return 0
    with subject.keeping_outputs():
        for first, second in pairs:
            layer, norm = model.get_submodule(first), model.get_submodule(second)
            if isinstance(layer, nn.Linear):
                fused = fusion.fuse_linear_bn_eval(layer, norm)
            else:
                fused = fusion.fuse_conv_bn_eval(layer, norm, layer.transposed)
            replace(model, first, fused), replace(model, second, nn.Identity())
    return len(pairs)


def replace(model, path, module):
    parent, _, name = path.rpartition(".")
    model.get_submodule(parent)._modules[name] = module


def fanouts(subject):
    plain = {}
    for path, targets in subject.graph.fanouts("*Norm*", nn.Linear).items():
        if is_plain_norm(norm := subject.model.get_submodule(path)):
            plain[norm] = set(map(subject.model.get_submodule, targets))
    if plain:
        with subject.keeping_outputs():
            for norm, targets in plain.items():
                scale = torch.empty(len(norm.weight)).uniform_(0.5, 2)
                for weight in norm.parameters():
                    weight /= scale
                for target in targets:
                    target.weight *= scale
    return len(plain)


def is_plain_norm(norm):
    """Whether its result is in proportion to its parameters, unlike Gemma's with `1 + weight`."""
    if getattr(norm, "weight", None) is None or norm.weight.dim() != 1:
        return False
    doubled = {name: 2 * weight for name, weight in norm.named_parameters()}
    size = len(norm.weight)
    for x in (torch.randn(2, 3, size), torch.randn(2, size, 3, 3), torch.randn(2, size)):
        try:
            once, twice = norm(x), torch.func.functional_call(norm, doubled, x)
        except (RuntimeError, ValueError, AssertionError):
            continue
        return torch.allclose(2 * once, twice, atol=1e-5) and bool(once.any())
    return False


def gradients(subject):
    """With every output as the loss: as the model is, and with a middle layer cut off each way."""
    model = subject.model
    layers = [path for path in subject.graph.find(nn.Linear, nn.Conv2d) if ":" not in path]
    changes = [lambda y: y, torch.Tensor.detach, lambda y: (y * 8).long() / 8]
    tried = 0
    for change in changes if layers else changes[:1]:
        middle = model.get_submodule(layers[len(layers) // 2]) if layers else nn.Identity()
        with middle.register_forward_hook(lambda module, args, y, change=change: change(y)):
            model.train().eval()  # models drop their caches here
            answer = subject.trace().unused(grad=True)
            model.zero_grad()
            try:
                loss = sum(tensor.sum() for tensor in subject.outputs())
                if loss.requires_grad:
                    loss.backward()
            except RuntimeError:
                continue  # the model has no backward pass in eval mode
        truth = {n for n, w in model.named_parameters() if w.requires_grad and w.grad is None}
        assert set(answer) == truth, f"wrong about {sorted(set(answer) ^ truth)[:3]}"
        tried += 1
    model.zero_grad()
    return tried


def freezing(subject):
    """Freeze what lies upstream of a middle layer. A step must change no layer there but others."""
    model, graph = subject.model, subject.graph
    layers = [node for node, kind in graph.nodes(data="kind") if kind == "layer"]
    upstream = max(map(graph.upstream, layers[len(layers) // 2 :][:8]), key=len, default=[])
    paths = {graph.nodes[node]["path"] for node in upstream if graph.nodes[node]["kind"] == "layer"}
    tied = {other for node in upstream for other in graph.nodes[node]["tied"]}
    loose = [node for node in upstream if graph.nodes[node]["kind"] == "parameter"]
    meant = {w for path in paths for w in model.get_submodule(path).parameters()}
    meant |= set(map(model.get_parameter, loose))
    before = {weight: weight.detach().clone() for weight in model.parameters()}
    with frozen(model, graph.parameter_names(upstream)):
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight) if weight.requires_grad else None
        torch.optim.SGD(model.parameters(), 0.5).step()
    still = {w for w in before if w.requires_grad and w.numel() and torch.equal(w, before[w])}
    for weight, values in before.items():
        weight.data, weight.grad = values, None
    assert still == {w for w in meant if w.requires_grad and w.numel()}, "others were frozen"
    for node in layers:
        own = set(model.get_submodule(path := graph.nodes[node]["path"]).parameters())
        assert not own & still or path in paths | tied, f"{node} was frozen unseen"
    return len(still)


@contextmanager
def setting(holder, name, value):
    before = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, before)


class Rewriting(torch.overrides.TorchFunctionMode):
    """Changes the first call that a rule applies to, as an edit of the model's source would."""

    def __init__(self, model, rule):
        self.model, self.rule, self.has_applied = model, rule, False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self.is_waiting and (changed := self.rule(name, func, args, kwargs)):
            self.is_waiting, self.has_applied = False, True
            return changed()
        return func(*args, **kwargs)

    def forward(self, *args, **kwargs):
        self.is_waiting = True
        with self:
            return type(self.model).forward(self.model, *args, **kwargs)


def two_of_a_shape(args):
    is_pair = len(args) == 2 and all(isinstance(each, torch.Tensor) for each in args)
    return (
        is_pair and args[0].shape == args[1].shape and args[0].dim() > 2 and args[0] is not args[1]
    )


def other_activation(name, func, args, kwargs):
    other = {"relu": nn.functional.gelu, "gelu": torch.relu, "silu": torch.relu}.get(name)
    return other and (lambda: other(args[0]))


def swapped_operands(name, func, args, kwargs):
    return name in ("add", "add_") and two_of_a_shape(args) and (lambda: args[1] + args[0])


def other_pool(name, func, args, kwargs):
    is_global = name == "adaptive_avg_pool2d" and args[1] in (1, (1, 1))
    return is_global and (lambda: nn.functional.adaptive_max_pool2d(*args))


def causal_mask(name, func, args, kwargs):
    flipped = {**kwargs, "is_causal": not kwargs.get("is_causal"), "attn_mask": None}
    return name == "scaled_dot_product_attention" and (lambda: func(*args[:3], **flipped))


def other_heads(name, func, args, kwargs):
    def with_one_more_split():
        halves = (each.unflatten(-1, (2, -1)).movedim(-2, 2).flatten(1, 2) for each in args[:3])
        return func(*halves).unflatten(1, (-1, 2)).movedim(2, -2).flatten(-2)

    if name == "multi_head_attention_forward" and args[4] > 1 and kwargs["attn_mask"] is None:
        return lambda: func(*args[:4], 1, *args[5:], **kwargs)
    is_even = name == "scaled_dot_product_attention" and args[0].shape[1::2] == args[2].shape[1::2]
    return is_even and args[0].dim() == 4 and args[0].shape[-1] % 2 == 0 and with_one_more_split


def mutations(subject):
    """Each of these changes to the model must be a difference."""
    model, tried = subject.model, []

    def must_differ(what):
        assert modflow.diff(subject.graph, subject.trace()), f"no difference for {what}"
        tried.append(what)

    for rule in (other_activation, swapped_operands, other_pool, causal_mask, other_heads):
        rewriting = Rewriting(model, rule)
        model.forward = functools.wraps(model.forward)(
            lambda *a, r=rewriting, **k: r.forward(*a, **k)
        )
        try:
            graph = subject.trace()
        finally:
            del model.forward
        if rewriting.has_applied:
            assert modflow.diff(subject.graph, graph), f"no difference for {rule.__name__}"
            tried.append(rule.__name__)
    facts = subject.graph.nodes
    paths = [
        facts[n]["path"] for n in subject.graph.find(nn.Linear, nn.Conv2d) if facts[n]["trainable"]
    ]
    layers = [m for m in map(model.get_submodule, paths) if isinstance(m.weight, nn.Parameter)]
    if layers:
        with setting(layers[-1].weight, "requires_grad", False):
            must_differ("freezing")
        first = {}
        for layer in layers:
            other = first.setdefault((type(layer), layer.weight.shape), layer)
            if other.weight is not layer.weight:
                with setting(layer, "weight", other.weight):
                    must_differ("a tie")
                break
        with layers[-1].register_forward_hook(lambda module, args, y: y.bfloat16().float()):
            must_differ("a dtype")
    return len(tried)


def sameness(subject):
    """Neither another way of running nor other weights is a difference."""
    found = modflow.diff(subject.graph, subject.trace(run="real"))
    assert not found, f"a real run differs: {found}"
    with torch.no_grad():
        for weight in subject.model.parameters():
            weight.copy_(weight.roll(1))
    found = modflow.diff(subject.graph, subject.trace())
    if found and any("another input may differ" in note for note in subject.graph.graph["notes"]):
        return 1  # values steer its branches, and the graph says so
    assert not found, f"other weights differ: {found}"
    return 2


# The first two only trace. After a true run, a model with a cache is no longer the same.
CHECKS = (sameness, mutations, costs, gradients, freezing, fanouts, chains)


def check(name, checks=CHECKS, most_macs=math.inf):
    """For each check, how many things it tried, or else why it failed."""
    subject, results = Subject(*catalog.build(name)), {}
    for each in checks if subject.graph.graph["macs"] <= most_macs else ():
        try:
            results[each.__name__] = each(subject)
        except Exception as error:
            results[each.__name__] = f"{type(error).__name__}: {error}"[:400]
    return results


def work(names, checks, most_macs):
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # random weights give many, and they are slow
    return [
        (name, check(name, [c for c in CHECKS if c.__name__ in checks], most_macs))
        for name in names
    ]


def main():
    all_checks = [each.__name__ for each in CHECKS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"], help="such as 'timm:*'")
    parser.add_argument("--checks", nargs="+", choices=all_checks, default=all_checks)
    parser.add_argument("--most-macs", type=float, default=math.inf, help="skip heavier models")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    names = [name for name in catalog.names() if any(fnmatch(name, glob) for glob in options.globs)]
    batches = [names[at : at + 20] for at in range(0, len(names), 20)]
    models, things, failed = Counter(), Counter(), Counter()
    with ThreadPoolExecutor(options.jobs) as pool:
        results = pool.map(
            lambda batch: alone(work, batch, options.checks, options.most_macs), batches
        )
        for name, found in chain.from_iterable(results):
            models["all"] += bool(found)
            for key, result in found.items():
                if isinstance(result, str):
                    failed[key] += 1
                    print(f"{name}: {key}: {result}", flush=True)
                else:
                    models[key] += result > 0
                    things[key] += result
    print(f"\n| of {models['all']} models | right | things tried | wrong |\n|---|---:|---:|---:|")
    for key in options.checks:
        print(f"| {key} | {models[key]} | {things[key]:,} | {failed[key]} |")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
