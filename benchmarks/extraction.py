"""Cut up the zoo and compare with the models: python -m benchmarks.extraction [GLOB ...]

With --peers it counts what torchvision and torch.export manage, and with --speed it times.
Exits with 1 if any result is wrong or any head fails.
"""

import argparse
import statistics
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import cache, partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import modflow
from benchmarks import catalog, oracle
from benchmarks.isolation import over_zoo

RIGHT, REFUSED, WRONG, FAILED = "right", "refused", "wrong", "failed"
TIMED = ["resnet18", "resnet50", "efficientnet_b0", "vit_b_16", "swin_t", "bert", "gpt2"]


class Reached(BaseException):
    pass


def cloned(value):
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), value)


def hooked(model, name, args, kwargs=None, *, stop=False):
    """What a forward hook sees at a call such as `fc` or `fc:2`."""
    path, _, number = name.partition(":")
    seen = []

    def hook(module, args, result):
        seen.append(result if stop else cloned(result))
        if stop and len(seen) == int(number or 1):
            raise Reached

    with model.get_submodule(path).register_forward_hook(hook), suppress(Reached):
        model(*args, **kwargs or {})
    return seen[int(number or 1) - 1]


def other_batch(args, kwargs):
    """Two samples with other values. A graph's nodes and edges are no batch, and stay valid."""

    def doubled(value):
        if isinstance(value, list):
            return [*value, *map(torch.rand_like, value)]
        if not isinstance(value, Tensor) or not value.dim() or len(value) == 2:
            return value
        return torch.cat([value, torch.rand_like(value) if value.is_floating_point() else value])

    return tuple(map(doubled, args)), {name: doubled(item) for name, item in kwargs.items()}


def other_size(args, kwargs):
    """A smaller image, or a shorter text or sound."""

    def cropped(tensor):
        if tensor.dim() >= 3 and tensor.shape[-1] == tensor.shape[-2] > 64:
            return tensor[..., :-32, :-32].contiguous()
        return tensor[:, :-3] if tensor.dim() == 2 and len(tensor) == 1 else tensor

    return tree_map_only(Tensor, cropped, (args, kwargs))


def call(function, *args, **kwargs):
    torch.manual_seed(0)
    with torch.no_grad():
        return function(*cloned(args), **cloned(kwargs))


def verdict(compute, expected):
    try:
        actual = oracle.tensors(compute())
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
    except modflow.ModflowError as error:
        return REFUSED, str(error)
    except AssertionError as error:
        return WRONG if "actual" in locals() else FAILED, str(error).partition("\n")[0]
    except Exception as error:
        return FAILED, repr(error)[:200]
    return RIGHT, ""


def middle_layer(graph):
    layers = [
        node
        for node, facts in graph.nodes(data=True)
        if facts["kind"] == "layer" and facts["path"] and not facts["functional"]
        if not facts["aliases"]
    ]
    return layers[len(layers) // 2]


def middle_cut(traced, output):
    """The call nearest to the middle at which `extract` cuts, with the tail from there."""
    graph = traced.layer_graph()
    layers = [node for node, kind in graph.nodes(data="kind") if kind == "layer"]
    cuts = [cut.after for cut in graph.cuts()]
    for layer in sorted(cuts, key=lambda node: abs(layers.index(node) - len(layers) // 2))[:8]:
        path, _, number = layer.partition(":")
        parts = path.split(".")
        outward = [".".join(parts[:count]) for count in range(len(parts), 0, -1)]
        for name in (f"{each}:{number}" if number else each for each in outward):
            with suppress(modflow.ModflowError):
                return name, traced.extract(output, inputs=name)
    return None, None


def run_tail(head, tail, args, kwargs, names, carry):
    """Pass the tail no more of the model's inputs than it asks for."""
    features, named, passed = call(head, *args, **kwargs), dict(zip(names, args)) | kwargs, {}  # noqa: B905
    while True:
        try:
            with torch.no_grad():
                return tail(carry(features), **cloned(passed))
        except modflow.ModflowError as error:
            asked = [name for name in named if name not in passed and repr(name) in str(error)]
            if not asked:
                raise
            passed |= {name: named[name] for name in asked}


def inputs_of(model, name, args, kwargs):
    """Each input that the model takes, with the result of the call `name` and the model's."""
    for label, change in (("", None), (", batch", other_batch), (", size", other_size)):
        given, named = change(args, kwargs) if change else (args, kwargs)
        if change and [*map(Tensor.size, oracle.tensors((given, named)))] == [
            *map(Tensor.size, oracle.tensors((args, kwargs)))
        ]:
            continue
        results = []
        with suppress(Exception if change else ()):
            with model.register_forward_hook(lambda *seen: results.append(seen[2])):  # noqa: B023
                inner = call(partial(hooked, model, name), given, named)
            results.append(oracle.tensors(inner))
        if len(results) == 2:
            yield label, given, named, *results


def check(name):
    model, args, kwargs = catalog.build(name)
    traced = modflow.trace(model, input_data=args, input_kwargs=kwargs)
    graph = traced.layer_graph()
    layer = middle_layer(graph)
    outputs = [node for node, kind in graph.nodes(data="kind") if kind == "output"]
    # A cache holds what every layer made, so no tail can give it.
    cut, tail = middle_cut(traced, "<output>")
    if tail is None:
        cut, tail = middle_cut(traced, outputs[0])
        pick = lambda result: oracle.tensors(result)[:1]  # noqa: E731
    else:
        pick = oracle.tensors
    head, replay, found = traced.extract(layer), cache(traced.graph_module), {}
    names = [node.target for node in traced.graph.find_nodes(op="placeholder")]
    for label, given, named, whole, inner in inputs_of(model, layer, args, kwargs):
        found[f"middle layer{label}"] = verdict(partial(call, head, *given, **named), inner)
        replayed = partial(call, lambda *args, **kwargs: replay()(*args, **kwargs), *given, **named)
        found[f"graph_module{label}"] = verdict(replayed, oracle.tensors(whole))
        if tail is not None:
            joined = partial(run_tail, traced.extract(cut), tail, given, named, names)
            found[f"head and tail{label}"] = verdict(partial(joined, lambda x: x), pick(whole))
            # A copy, like features from a file, says nothing of the input that it came from.
            found[f"tail alone{label}"] = verdict(partial(joined, cloned), pick(whole))
    if tail is None and graph.cuts():
        found["head and tail"] = REFUSED, "no call ends at a cut"
    return found


def check_peers(name):
    from torchvision.models.feature_extraction import create_feature_extractor

    model, args, kwargs = catalog.build(name)
    layer = middle_layer(modflow.layer_graph(model, input_data=args, input_kwargs=kwargs))
    node = layer.replace(":2", "_1")
    tools = {
        "create_feature_extractor": lambda: create_feature_extractor(model, [node]),
        "torch.export": lambda: torch.export.export(model, args, kwargs).module(),
    }
    cases, found = list(inputs_of(model, layer, args, kwargs))[:2], {}
    for tool, make in tools.items():
        try:
            model.eval()  # a tool that fails may leave it in train mode
            module = make()
        except Exception as error:
            found |= {f"{tool}{case[0]}": (FAILED, repr(error)[:200]) for case in cases}
            continue
        for label, given, named, whole, inner in cases:
            expected = oracle.tensors(whole) if tool == "torch.export" else inner
            found[f"{tool}{label}"] = verdict(partial(call, module, *given, **named), expected)
    return found


def seconds(*functions, repeats):
    """Medians after a warm-up. The functions take turns, so that they meet the same load."""
    times = [[] for _ in functions]
    for _ in range(repeats + 1):
        for function, taken in zip(functions, times, strict=True):
            start = time.perf_counter()
            function()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in times]


def timings(name):
    import torchvision
    import transformers

    if name in ("bert", "gpt2"):
        config = transformers.AutoConfig.for_model(name, use_cache=False)
        model, x = transformers.AutoModel.from_config(config).eval(), torch.randint(999, (1, 128))
    else:
        model, x = torchvision.models.get_model(name).eval(), torch.randn(catalog.IMAGE)
    cut, tail = middle_cut(modflow.trace(model, input_data=x), "<output>")
    extract = lambda: modflow.trace(model, input_data=x).extract(cut)  # noqa: E731
    ours, theirs = seconds(extract, lambda: torch.export.export(model, (x,)), repeats=3)
    head = extract()
    with torch.no_grad():
        features = head(x)
        calls = (lambda: head(x), lambda: hooked(model, cut, (x,), stop=True))
        calls += (lambda: tail(features), lambda: model(x))
        first, part, second, whole = seconds(*calls, repeats=41)
    overheads = f"{first / part - 1:+.1%} | {(first + second) / whole - 1:+.1%}"
    times = f"{ours * 1e3:,.0f} ms | {theirs * 1e3:,.0f} ms | {theirs / ours:.1f}"
    return f"| {name} | {times} | {overheads} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"], help="such as 'timm:*'")
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--every", type=int, default=1, help="take every nth model")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    if options.speed:
        print("| model | trace and extract | torch.export | times as fast | head | head and tail |")
        for name in TIMED:
            print(timings(name), flush=True)
        return 0
    counts = {}
    names = catalog.matching(options.globs)[:: options.every]
    for name, found in over_zoo(check_peers if options.peers else check, names, options.jobs):
        if isinstance(found, str):
            found = {"the check itself": (FAILED, found)}
        for key, (outcome, why) in found.items():
            counts.setdefault(key, Counter())[outcome] += 1
            if outcome != RIGHT and not options.peers:
                print(f"{name}: {key}: {outcome}: {why}", flush=True)
    outcomes = RIGHT, REFUSED, FAILED, WRONG
    print(f"\n| of {len(names)} models | {' | '.join(outcomes)} |\n|---{'|---:' * 4}|")
    for key, count in sorted(counts.items()):
        print(f"| {key} | {' | '.join(str(count[outcome]) for outcome in outcomes)} |")
    heads_refuse = any(count[REFUSED] for key, count in counts.items() if "middle" in key)
    is_bad = heads_refuse or any(count[WRONG] or count[FAILED] for count in counts.values())
    return int(is_bad and not options.peers)


if __name__ == "__main__":
    sys.exit(main())
