"""Prune the zoo and prove the result: python -m benchmarks.pruning [GLOB ...]

With --peer it counts what Torch-Pruning manages without hints, and with --speed it times both.
With --configs it counts the transformers models that from_pretrained loads after pruning.
Exits with 1 if any check fails. The checks use torch alone, apart from the groups and `prune`.
"""

import argparse
import copy
import random
import re
import signal
import statistics
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import ExitStack

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import modflow
from benchmarks import catalog, oracle
from benchmarks.extraction import call, cloned, seconds
from benchmarks.isolation import over_zoo

TIMED = ["resnet18", "resnet50", "mobilenet_v2", "densenet121", "efficientnet_b0", "convnext_tiny"]
TIMED += ["vit_b_16"]
OUTCOMES = ["reloads with the same outputs", "warns", "wrong or failed"]
PATIENCE = 25  # seconds for Torch-Pruning


def results(value):
    """The tensors in an output, without a cache, whose heads are reordered with the model's."""
    if hasattr(value, "keys"):
        value = [part for part in value.values() if "Cache" not in type(part).__name__]
    return oracle.tensors(value)


def randomize(model):
    """Norms start out equal in every channel and attention flat, which would hide a wrong order."""
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.weight.normal_(0, layer.in_features**-0.5)
        for name, held in (*model.named_parameters(), *model.named_buffers()):
            is_even = held.is_floating_point() and held.numel() > 1 and held.min() == held.max()
            if is_even and held.ndim > 1 and not held.any():
                held.normal_(0, 0.02)
            elif is_even:
                is_scale = held.flatten()[0] > 0 or name.endswith("var")
                held.uniform_(0.7, 1.3) if is_scale else held.add_(torch.randn_like(held) / 10)
    return model


def calibrate(model, args, kwargs):
    """Give each batch norm statistics of the size of its input, or the signal would die out."""

    def adjust(norm, given):
        if getattr(norm, "running_var", None) is not None and (spread := given[0].std()) > 0:
            norm.running_var.uniform_(0.7, 1.3).mul_(spread**2 + given[0].mean() ** 2)
            norm.running_mean.normal_(0, 0.1).mul_(spread)

    with ExitStack() as hooks:
        for module in model.modules():
            if hasattr(module, "running_var"):
                hooks.enter_context(module.register_forward_pre_hook(adjust))
        call(model, *args, **kwargs)
    return model


def difference(first, second):
    """Why two lists of tensors differ by more than rounding, relative to their spread, or None."""
    if [each.shape for each in first] != [each.shape for each in second]:
        return "other shapes"
    for one, other in zip(first, second, strict=True):
        one, other = one.double().nan_to_num(), other.double().nan_to_num()
        if one.numel() and (error := (one - other).norm()) > 1e-3 * one.norm():
            return f"an error of {error / one.norm():.2g}"
    return None


def shuffles(groups):
    draw = random.Random(0)
    return {g.name: draw.sample(range(g.size), g.size) for g in groups if not g.fixed}


def tensor_at(model, path):
    module, _, name = path.rpartition(".")
    return getattr(model.get_submodule(module), name)


def zero_units(model, group, units):
    """Zero every weight that reads these units. It finds those by the layers' own conventions."""
    is_read = False
    for member in group.members:
        module, held = (
            model.get_submodule(member.path.rpartition(".")[0]),
            tensor_at(model, member.path),
        )
        is_flipped = getattr(module, "transposed", False) or type(module).__name__ == "Conv1D"
        is_layer = isinstance(module, nn.Linear | nn.modules.conv._ConvNd) or is_flipped
        if is_layer and member.path.endswith(".weight") and member.dim == (0 if is_flipped else 1):
            indices = [index for unit in units for index in member.indices[unit]]
            held.data.index_fill_(member.dim, torch.tensor(indices), 0)
            is_read = True
    return is_read


def disturb(model, group, units):
    for member in group.members:
        held = tensor_at(model, member.path).data
        indices = torch.tensor([index for unit in units for index in member.indices[unit]])
        if held.is_floating_point():
            held.index_copy_(member.dim, indices, held.index_select(member.dim, indices) * 3)


def silenced(model, groups, args, kwargs):
    """A copy in which a third of some groups' units have no effect, and the units that stay.

    A norm or softmax across a group lets silenced units count all the same. That shows when their
    values are changed, and halving the list finds those groups.
    """
    model, draw = copy.deepcopy(model), random.Random(0)
    gone = {g.name: draw.sample(range(g.size), max(1, g.size // 3)) for g in groups if g.size > 1}
    normed = {
        path
        for path, module in model.named_modules()
        if "norm" in type(module).__name__.lower() and "batch" not in type(module).__name__.lower()
    }
    groups = [g for g in groups if normed.isdisjoint(m.path.rpartition(".")[0] for m in g.members)]
    groups = [g for g in groups if g.name in gone and zero_units(model, g, gone[g.name])]
    expected, budget = results(call(model, *args, **kwargs)), [5]

    def without_effect(some):
        budget[0] -= 1
        if budget[0] < 0 or not some:
            return []
        changed = copy.deepcopy(model)
        for group in some:
            disturb(changed, group, gone[group.name])
        if all(map(torch.equal, expected, results(call(changed, *args, **kwargs)))):
            return some
        half = len(some) // 2
        return without_effect(some[:half]) + without_effect(some[half:]) if half else []

    keep = {g.name: sorted(set(range(g.size)) - set(gone[g.name])) for g in without_effect(groups)}
    return model, keep, expected


def trains(model, args, kwargs, expected):
    """Why a pruned model does not run forward and backward to outputs of the same shapes."""
    torch.manual_seed(0)
    outputs = results(model(*cloned(args), **cloned(kwargs)))
    is_detector = isinstance(args[0] if args else None, list)  # it finds another number of boxes
    if [y.shape[is_detector:] for y in outputs] != [y.shape[is_detector:] for y in expected]:
        return "other shapes"
    if getattr(getattr(model, "config", None), "use_cache", False):  # some write to it in place
        outputs = results(model(*args, **kwargs, use_cache=False))
    sum(y.sum() for y in outputs if y.requires_grad).backward()
    return None


def flops(model, args, kwargs):
    with (
        FlopCounterMode(display=False) as counter,
        nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
    ):
        model(*cloned(args), **cloned(kwargs))
    return counter.get_total_flops()


def attempt(function):
    try:
        return function()
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[:300]}"


def check(name):
    warnings.filterwarnings("ignore", "No config describes")  # --configs counts these
    model, args, kwargs = catalog.build(name)
    example = {"input_data": args, "input_kwargs": kwargs}
    traced = modflow.trace(calibrate(randomize(model), args, kwargs), **example)
    groups = [group for group in traced.channel_groups() if not group.fixed]
    expected, found = results(call(model, *args, **kwargs)), {}

    def same(pruned, expected):
        return difference(expected, results(call(pruned, *args, **kwargs)))

    def shuffling():
        shuffled = traced.prune(keep=shuffles(groups))
        problem = same(shuffled, expected)
        if first := next((group.members[0].path for group in groups if group.size > 3), None):
            tensor_at(shuffled, first).data.copy_(tensor_at(model, first))
        is_seen = first and same(shuffled, expected)
        found["with the first member left unshuffled, that check fails"] = None if is_seen else "no"
        return problem

    def removal():
        quiet, keep, expected = silenced(model, groups, args, kwargs)
        found["has silent units to remove"] = None if keep else "no"
        found["resetting them equals zeroing their readers"] = attempt(lambda: resetting(keep))
        return same(modflow.trace(quiet, **example).prune(keep=keep), expected)

    def resetting(keep):
        zeroed, reset = copy.deepcopy(model), copy.deepcopy(model)
        chosen = [group for group in groups if group.name in keep]
        units = {g.name: sorted(set(range(g.size)) - set(keep[g.name])) for g in chosen}
        for group in chosen:
            zero_units(zeroed, group, units[group.name])
        modflow.trace(reset, **example).reset_units(units)
        if units and all(map(torch.equal, reset.parameters(), zeroed.parameters())):
            return "no weight is new"
        return same(reset, results(call(zeroed, *args, **kwargs)))

    def halving():
        pruned = traced.prune(0.5)
        left = flops(pruned, args, kwargs) / flops(model, args, kwargs)
        found["loses 40% of its multiply-adds"] = None if left <= 0.6 else f"{1 - left:.0%}"
        return trains(pruned, args, kwargs, expected)

    found["shuffling changes nothing"] = attempt(shuffling)
    found["removing silent units changes nothing"] = attempt(removal)
    found["runs at ratio 0.5"] = attempt(halving)
    return found


def reloaded(model):
    """The model after save_pretrained and from_pretrained."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder).eval()


def check_config(name):
    """Which of the OUTCOMES a transformers model has at ratio 0.5, and the details."""
    model, args, kwargs = catalog.build(name)
    with torch.no_grad():  # A tensor that is not saved must keep the values of its constructor.
        skipped = getattr(model, "_keys_to_ignore_on_save", None) or ()
        saved = model.state_dict().keys() - set(skipped)
        named = (*model.named_parameters(), *model.named_buffers())
        unsaved = {path: held.clone() for path, held in named if path not in saved}
        calibrate(randomize(model), args, kwargs)
        for path, held in unsaved.items():
            tensor_at(model, path).copy_(held)
    traced = modflow.trace(model, input_data=args, input_kwargs=kwargs)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pruned = traced.prune(0.5)
    for text in (str(warning.message) for warning in caught):
        if text.startswith("No config describes"):
            return OUTCOMES[1], re.sub(r" It keeps the old config.*into the result\.", "", text)
    outputs = [results(call(each, *args, **kwargs)) for each in (pruned, reloaded(pruned))]
    problem = difference(*outputs)
    return OUTCOMES[2 if problem else 0], problem


def count_configs(names, jobs):
    counts = Counter()
    for name, found in over_zoo(check_config, names, jobs):
        outcome, details = (OUTCOMES[2], found) if isinstance(found, str) else found
        counts[outcome] += 1
        if details:
            print(f"{name}: {outcome}: {details}", flush=True)
    print(f"\n| of {len(names)} models at ratio 0.5 | |\n|---|---:|")
    for outcome in OUTCOMES:
        print(f"| {outcome} | {counts[outcome]} |")
    return int(counts[OUTCOMES[2]] > 0)


def peer_graph(model, args, kwargs):
    import torch_pruning

    def forward(model, _):
        return results(model(*args, **kwargs))

    example = oracle.tensors((args, kwargs))[0]
    return {"example_inputs": example, "forward_fn": forward}, torch_pruning


def check_peer(name):
    """Its one hint is which layers make the outputs, without which it prunes the classes away."""
    model, args, kwargs = catalog.build(name)
    expected, before = results(call(model, *args, **kwargs)), flops(model, args, kwargs)
    options, torch_pruning = peer_graph(model, args, kwargs)
    graph = modflow.layer_graph(model, input_data=args, input_kwargs=kwargs)
    outputs = [node for node, kind in graph.nodes(data="kind") if kind == "output"]
    paths = {graph.nodes[each]["path"] for node in outputs for each in graph.producers(node)}
    last = [module for path, module in model.named_modules() if path in paths]
    found = {}

    def out_of_time(*_):
        raise TimeoutError(f"more than {PATIENCE} s")

    def halving():
        importance = torch_pruning.importance.GroupMagnitudeImportance()
        signal.signal(signal.SIGALRM, out_of_time)
        signal.alarm(PATIENCE)
        try:
            torch_pruning.pruner.BasePruner(
                model, importance=importance, pruning_ratio=0.5, ignored_layers=last, **options
            ).step()
        finally:
            signal.alarm(0)
        if (problem := trains(model, args, kwargs, expected)) is None:
            left = flops(model, args, kwargs) / before
            found["loses 40% of its multiply-adds"] = None if left <= 0.6 else f"{1 - left:.0%}"
        return problem

    found["runs at ratio 0.5"] = attempt(halving)
    return found


def timings():
    import torch_pruning
    import torchvision
    import transformers

    ratios, x = [], torch.randn(catalog.IMAGE)
    print("| model | modflow | Torch-Pruning | times as fast |")
    for name in TIMED:
        model = torchvision.models.get_model(name).eval()
        ours, theirs = seconds(
            lambda model=model: modflow.trace(model, input_data=x).channel_groups(),
            lambda model=model: list(
                torch_pruning.DependencyGraph().build_dependency(model, x).get_all_groups()
            ),
            repeats=7,
        )
        ratios.append(theirs / ours)
        print(
            f"| {name} | {ours * 1e3:,.0f} ms | {theirs * 1e3:,.0f} ms | {ratios[-1]:.1f} |",
            flush=True,
        )
    print(f"| geometric mean | | | {statistics.geometric_mean(ratios):.1f} |")
    model = torchvision.models.resnet18().eval()
    traced = modflow.trace(model, input_data=x)
    units = {group.name: range(4) for group in traced.channel_groups() if not group.fixed}
    reset, forward = seconds(lambda: traced.reset_units(units), lambda: call(model, x), repeats=21)
    print(
        f"Resetting 4 units of each group: {reset * 1e3:.0f} ms; a forward: {forward * 1e3:.0f} ms"
    )
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8)
    with torch.device("meta"):
        llama = transformers.LlamaForCausalLM(config)
    plain, grouped = seconds(
        lambda: modflow.trace(llama, (1, 128)),
        lambda: modflow.trace(llama, (1, 128)).channel_groups(),
        repeats=3,
    )
    print(f"Llama-70B: {grouped:.2f} s, {grouped / plain:.1f} times its trace of {plain:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"], help="such as 'timm:*'")
    parser.add_argument("--peer", action="store_true")
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--configs", action="store_true")
    parser.add_argument("--every", type=int, default=1, help="take every nth model")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    if options.speed:
        return timings()
    if options.configs:
        names = [
            name for name in catalog.matching(options.globs) if name.startswith("transformers:")
        ]
        return count_configs(names[:: options.every], options.jobs)
    names, passed = catalog.matching(options.globs)[:: options.every], Counter()
    for name, found in over_zoo(check_peer if options.peer else check, names, options.jobs):
        for key, problem in ({"the check": found} if isinstance(found, str) else found).items():
            passed[key] += problem is None
            if problem:
                print(f"{name}: {key}: {problem}", flush=True)
    print(f"\n| of {len(names)} models | |\n|---|---:|")
    for key, count in passed.items():
        print(f"| {key} | {count} |")
    must_hold = [count for key, count in passed.items() if key.startswith(("shuf", "re", "runs"))]
    return int(not options.peer and min(must_hold, default=0) < len(names))


if __name__ == "__main__":
    sys.exit(main())
