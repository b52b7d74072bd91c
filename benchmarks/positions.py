"""Check `mixing` and `receptive_fields` on the zoo: python -m benchmarks.positions [GLOB ...]

`mixing` must be empty exactly where changing one sample, or a later token, changes no other output,
and must name a planted leak first. With --fields the sizes are compared with the extent of
autograd's gradient, and with --speed both are timed. Exits with 1 if any answer is wrong.
"""

import argparse
import copy
import random
import sys
import warnings
from collections import Counter
from unittest import mock

import numpy
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

import modflow
from benchmarks import catalog, oracle
from benchmarks.extraction import other_batch, seconds
from benchmarks.isolation import over_zoo
from benchmarks.pruning import calibrate, randomize

RIGHT, WRONG, UNDECIDED = "right", "wrong", "undecided"


def randomized(model):
    """Return a copy in which no weight is constant, so that none hides a dependency."""
    return randomize(copy.deepcopy(model))


@torch.no_grad()
def outputs(model, args, kwargs):
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)
    # If routing changes an expert's number of tokens, its dropout would shift all later draws.
    with mock.patch.object(functional, "dropout", lambda x, *args, **kwargs: x):
        result = model(*args, **kwargs)
    is_per_image = isinstance(result, list) and isinstance(result[0], dict)
    return (
        [each[None] for each in oracle.tensors(result[0])]
        if is_per_image
        else oracle.tensors(result)
    )


def changed(tensor, dim, at):
    """Return a tensor with other values at one position."""
    tensor = tensor.clone()
    part = tensor.select(dim, at)
    part.copy_(
        3 * torch.randn_like(part) + 1
        if part.is_floating_point()
        else part % 7 + 5 + (part == part % 7 + 5)
    )
    return tensor


def does_mix(model, args, kwargs, dim=0, causal=False, before=None):
    """Tell whether changing a position of the first tensor changes an output at another.

    With `causal`, only earlier positions count, and only in the first output. `before` has the
    outputs for the unchanged input, if they are known.
    """
    # The ids of a text with images hold placeholders that must stay, so its images are changed.
    first = kwargs.get("pixel_values", oracle.tensors((args, kwargs))[0])
    before, count = before or outputs(model, args, kwargs), first.shape[dim]
    if args and isinstance(args[0], list):  # A detector takes a list of images.
        after = outputs(model, ([args[0][0], torch.rand_like(args[0][1])],), kwargs)
        return any(map(differ, before, after))
    for at in sorted({0, 1, count // 2, count - 2, count - 1} & {*range(causal, count)}):
        other = changed(first, dim, at)
        after = outputs(model, *tree_map(lambda x, y=other: y if x is first else x, (args, kwargs)))
        kept = torch.tensor([x for x in range(at if causal else count) if x != at])
        for x, y in list(zip(before, after, strict=False))[: 1 if dim else None]:
            if x.shape[dim : dim + 1] == (count,) and differ(
                *(z.index_select(dim, kept) for z in (x, y))
            ):
                return True
    return False


def differ(x, y):
    """Tell whether two tensors differ by more than the rounding that expert routing causes."""
    x, y = x.double().nan_to_num(), y.double().nan_to_num()
    return x.shape != y.shape or bool((x - y).norm() > 1e-5 * x.norm())


def middle_block(model):
    """Return the path of the middle one of the longest run of blocks of one class, or None."""
    runs = [
        [
            f"{path}.{name}".lstrip(".")
            for name, child in module.named_children()
            if type(child) is kind
        ]
        for path, module in model.named_modules()
        if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        for kind in {type(child) for child in module.children() if [*child.children()]}
    ]
    longest = max(sorted(runs), key=len, default=[])
    return longest[len(longest) // 2] if len(longest) > 1 else None


def leaky(block):
    """Make a block add a little of the mean over all of its result, through a zero gain."""
    forward, gain = block.forward, nn.Parameter(torch.zeros(()))

    def leaking(*args, **kwargs):
        result = forward(*args, **kwargs)
        first = oracle.tensors(result)[0]
        return tree_map(lambda x: x + gain * x.mean() if x is first else x, result)

    block.forward, block.gain = leaking, gain


def check(name):
    model, args, kwargs = catalog.build(name)
    two, found = other_batch(args, kwargs), {}
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):  # Smaller weights would let a norm's eps drown the signal.
            nn.init.normal_(layer.weight, 0, layer.weight[0].numel() ** -0.5)
    calibrate(randomize(model), *two)
    is_text = "input_ids" in kwargs and kwargs.keys().isdisjoint(
        {"pixel_values", "decoder_input_ids"}
    )
    clean = []
    for mode in ("eval", "train"):
        try:
            before = outputs(model.train(mode == "train"), *two)
        except Exception:
            continue  # A detector needs targets in train mode.
        given = (args, kwargs) if mode == "eval" else two
        traced = modflow.trace(model, input_data=given[0], input_kwargs=given[1], mode=mode)
        for label, dim, causal in (("samples", 0, False), ("causality", 1, True))[: 1 + is_text]:
            places, mixes = (
                traced.mixing(dim, causal=causal),
                does_mix(model, *two, dim, causal, before),
            )
            outcome = RIGHT if bool(places) == mixes else WRONG
            outcome = UNDECIDED if places and all(place.doubt for place in places) else outcome
            is_expected = all("batch_norm" in x.op or causal for x in places) and outcome == RIGHT
            found[f"{label}, {mode} mode"] = (
                outcome,
                "" if is_expected else f"{[*map(str, places[:3])]}",
            )
            clean += [(traced, label, dim, causal)] * (mode == "eval" and not places)
    called = {node.rpartition(".")[0] for node in traced.layer_graph()}
    if (block := middle_block(model)) and any(
        f"{path}.".startswith(f"{block}.") for path in called
    ):
        leaky(model.get_submodule(block))
        for traced, label, dim, causal in clean:
            paths = [place.path for place in traced.mixing(dim, causal=causal)]
            is_right = paths[:1] == [block]
            found[f"{label}, a planted leak"] = (
                (RIGHT, "") if is_right else (WRONG, f"{block}: {paths[:3]}")
            )
    return found


class Linearized(TorchFunctionMode):
    """Makes max pools averages and leaves out activations, which would hide part of a gradient."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", "").rstrip("_"), kwargs or {}
        if name in ("relu", "relu6", "hardtanh", "hardswish", "gelu", "silu", "mish"):
            return functional.leaky_relu(args[0], 0.5)
        if name.startswith("max_pool"):
            given = dict(zip(("kernel_size", "stride", "padding"), args[1:], strict=False)) | kwargs
            options = {
                key: given[key] for key in ("stride", "padding", "ceil_mode") if key in given
            }
            return getattr(functional, f"avg{name[3:]}")(args[0], given["kernel_size"], **options)
        return func(*args, **kwargs)


class Reached(Exception):
    pass


def channels_first(x):
    """Return a video whose frames come before its three colours with the colours first."""
    return x.transpose(1, 2) if x.ndim == 5 and x.shape[2] == 3 else x


def gradient_extent(model, path, x, steps=4):
    """Return the largest extent of the input's gradient from the middle elements of a result."""

    def stop(module, args, result):
        raise Reached(oracle.tensors(result)[0])

    x = x.clone().requires_grad_()
    with model.get_submodule(path).register_forward_hook(stop), Linearized():
        try:
            model(x)
        except Reached as reached:
            result = reached.args[0]
    sizes = []
    for step in range(steps):
        middle = tuple(min(size // 2 + step, size - 1) for size in result.shape[2:])
        chosen = result[(0, slice(None), *middle)]
        (gradient,) = torch.autograd.grad(
            (chosen * torch.randn_like(chosen)).sum(), x, retain_graph=True
        )
        hit = channels_first(gradient)[0].ne(0).any(0).nonzero()
        sizes.append(hit.amax(0) - hit.amin(0) + 1)
    return tuple(torch.stack(sizes).amax(0).tolist())


def check_fields(name):
    """Compare the deepest feature map whose field fits into the input, and the first global one."""
    model, args, kwargs = catalog.build(name)
    x = oracle.tensors((args, kwargs))[0]
    if (
        len(args) + len(kwargs) > 1
        or not isinstance((*args, *kwargs.values())[0], Tensor)
        or x.ndim < 4
    ):
        return {}
    calibrate(randomize(model), args, kwargs)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        traced = modflow.trace(model, input_data=x)
        fields = traced.receptive_fields()
    if unknown := [str(each.message) for each in caught if "left out" in str(each.message)]:
        return {"a finite size": (UNDECIDED, unknown[0])}
    graph, whole = traced.layer_graph(), tuple(channels_first(x).shape[2:])
    # The gradient is taken at a module's first call, so modules with several are left out.
    maps = [x for x in graph.find("Conv2d", "Conv3d") if x in fields and ":" not in x]
    maps = [x for x in maps if not graph.nodes[x]["aliases"]]
    sizes = {x: fields[x].size[-len(whole) :] for x in maps}  # The channels may be in the grid.
    finite = [
        x
        for x in maps
        if all((n and n < 0.7 * m) or (n and m < 20) for n, m in zip(sizes[x], whole, strict=True))
    ]
    endless = [x for x in maps if all(n is None for n in sizes[x])]
    found = {}
    for label, path in [("a finite size", x) for x in finite[-1:]] + [
        ("the whole input", x) for x in endless[:1]
    ]:
        expected = tuple(min(n or m, m) for n, m in zip(sizes[path], whole, strict=True))
        actual = gradient_extent(model, path, x, steps=2)
        # Strides may leave the last rows of the input unread, and a short dimension cuts the field
        # off.
        fits = [
            a == e or ((e == m or m < 20) and (0.85 * m if m > 20 else 0) <= a <= e)
            for a, e, m in zip(actual, expected, whole, strict=True)
        ]
        found[label] = (
            (RIGHT, "") if all(fits) else (WRONG, f"{path}: {fields[path]}, gradient {actual}")
        )
    return found


def timings():
    import torchvision
    import transformers

    torch.set_num_threads(1)
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config()).eval()
    resnet = torchvision.models.resnet50().eval()
    questions = {
        "samples": lambda traced: traced.mixing(),
        "causality": lambda traced: traced.mixing(1, causal=True),
        "fields": lambda traced: traced.receptive_fields(),
    }
    print("| model | question | time | forward passes |")
    for label, model, x, asked in (
        ("GPT-2, 128 tokens", gpt2, torch.randint(999, (1, 128)), ("samples", "causality")),
        ("GPT-2, 1,024 tokens", gpt2, torch.randint(999, (1, 1024)), ("samples", "causality")),
        ("ResNet-50", resnet, torch.randn(catalog.IMAGE), ("samples", "fields")),
    ):
        traced = modflow.trace(model, input_data=x)
        for question in asked:
            calls = (
                (lambda f=questions[question], t=traced: f(t)),
                (lambda m=model, x=x: outputs(m, (x,), {})),
            )
            ours, forward = seconds(*calls, repeats=5)
            print(
                f"| {label} | {question} | {ours * 1e3:,.0f} ms | {ours / forward:.1f} |",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"], help="such as 'timm:*'")
    parser.add_argument("--fields", action="store_true")
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--jobs", type=int, default=2)
    options, counts = parser.parse_args(), {}
    if options.speed:
        return timings()
    names = catalog.matching(options.globs)
    for name, found in over_zoo(check_fields if options.fields else check, names, options.jobs):
        rows = {"the check itself": (WRONG, found)} if isinstance(found, str) else found
        for key, (outcome, why) in rows.items():
            counts.setdefault(key, Counter())[outcome] += 1
            if why:
                print(f"{name}: {key}: {outcome}: {why}", flush=True)
    print(f"\n| of {len(names)} models | {RIGHT} | {UNDECIDED} | {WRONG} |")
    for key, count in counts.items():
        print(f"| {key} | {count[RIGHT]} | {count[UNDECIDED]} | {count[WRONG]} |")
    return int(any(count[WRONG] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
