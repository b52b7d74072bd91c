"""Check the channel rules against torch's own samples of ops: python -m benchmarks.rules [GLOB]

Each sample from `op_db` becomes a model whose parameters are the op's operands. The model
multiplies each result by a further parameter of random values, and returns the sum. Then
`prune(keep=...)` reorders the units of every free group, and the sums must stay the same. If a rule
calls the axis that `sort` runs along free, that parameter moves while the sorted values do not,
and the sum changes. The check uses only modflow's public API, and so shares no code with the rules.

Each call is also spelled in other ways, such as `x.sum(axis=1)` for `torch.sum(x, 1)`. A spelling
counts if torch accepts it and gives the same result. It must pass the same check, and have the same
free groups as the sample. Exits with 1 if any call fails.
"""

import argparse
import inspect
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatch
from functools import reduce
from string import ascii_lowercase
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import resolve_name
from torch.utils._pytree import tree_leaves, tree_map

import modflow
from benchmarks.isolation import alone

SAME = "have free groups, and reordering them changes nothing"
FIXED = "have no free group"
WRONG = "give other outputs once reordered"
INCONSISTENT = "have other free groups than the same call spelled otherwise"
RAISED = "raise an error"
FAILURES = WRONG, INCONSISTENT, RAISED

NUMPY_NAMES = {"dim": "axis", "keepdim": "keepdims", "input": "x", "other": "x2"}
MOST_WITHOUT_GROUPS = 4  # If its first samples have no free group, an op likely has no rule.
UNINITIALIZED = ("*empty*", "resize_*")  # These ops return whatever their memory held before.


class Slot:
    """Stands for one of a sample's tensors among a call's arguments."""

    def __init__(self, index):
        self.index = index

    def __repr__(self):
        return f"t{self.index}"


class Call(NamedTuple):
    """A function with its arguments, in which each tensor is a `Slot`."""

    function: Any
    args: tuple
    kwargs: dict

    def run(self, tensors):
        """Return the tensors that the function gives for copies of these."""
        copies = [tensor.clone() for tensor in tensors]
        args, kwargs = replaced((self.args, self.kwargs), Slot, lambda slot: copies[slot.index])
        results = tree_leaves(self.function(*args, **kwargs))
        return [result for result in results if isinstance(result, Tensor)]

    def __str__(self):
        name = resolve_name(self.function) or self.function
        keywords = (f"{name}={value!r}" for name, value in self.kwargs.items())
        return f"{name}({', '.join([*map(repr, self.args), *keywords])})"


class Probed(nn.Module):
    """Makes a call on its own parameters, and returns a randomly weighted sum of each result."""

    def __init__(self, call, tensors, results):
        super().__init__()
        self.call = lambda operands: call.run(operands)
        self.operands = nn.ParameterList(nn.Parameter(each, False) for each in tensors)
        self.probes = nn.ParameterList(torch.randn(each.shape).double() for each in results)

    def forward(self):
        results = zip(self.call(self.operands), self.probes, strict=False)
        # `asinh` keeps one huge value from hiding the others.
        weighted = [y.double().nan_to_num(3, 5, -7).asinh() * probe for y, probe in results]
        # Only the dimensions that a layer sums over or produces are listed as groups, and `einsum`
        # counts as a layer. So the operands are summed too.
        tensors = [*weighted, *self.operands]
        return [torch.einsum(f"{ascii_lowercase[: each.dim()]}->", each) for each in tensors]


def check(call, tensors, used=None):
    """Return the verdict on one call, and its free groups or the error that it raised.

    Args:
        used: How many of the call's results the model uses. The default is all of them.
    """
    model = Probed(call, tensors, call.run(tensors)[:used])
    try:
        traced = modflow.trace(model, input_data=())
        free = [group for group in traced.channel_groups() if group.fixed is None]
        if not free:
            return FIXED, []
        found = traced.prune(keep={group.name: shuffled(group.size) for group in free})()
    except Exception as error:
        return RAISED, f"{type(error).__name__}: {error}"
    pairs = zip(found, model(), strict=True)
    is_same = all(torch.allclose(*pair, rtol=1e-5, atol=1e-5, equal_nan=True) for pair in pairs)
    spans = sorted(sorted((each.path, each.dim) for each in group.members) for group in free)
    return SAME if is_same else WRONG, spans


def shuffled(size):
    """Return the numbers below `size` in a random order that is not the usual one, if any is."""
    order = list(range(size))
    while size > 1 and order == sorted(order):
        random.shuffle(order)
    return order


def replaced(value, kind, change):
    """Return nested arguments with `change` applied to each item of exactly this type."""
    return tree_map(lambda item: change(item) if type(item) is kind else item, value)


def results_of(call, tensors):
    """Return a call's results, or None unless it runs, draws no random numbers and gives reals."""
    state = torch.get_rng_state()
    try:
        results = call.run(tensors)
    except Exception:
        return None
    is_random = not torch.equal(state, torch.get_rng_state())
    return results if results and not is_random and all(map(is_plain, results)) else None


def is_plain(tensor):
    return tensor.layout is torch.strided and not tensor.is_complex()


def gives(call, tensors, expected):
    """Return whether a call runs, and gives exactly the expected results."""
    with suppress(AssertionError, TypeError):
        torch.testing.assert_close(
            results_of(call, tensors), expected, rtol=0, atol=0, equal_nan=True
        )
        return True
    return False


def parameter_lists(function, name):
    """Return the positional parameters of each form of a function, as names with defaults."""
    if inspect.isfunction(function):
        parameters = inspect.signature(function).parameters.values()
        if named := [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]:
            return [named]
    packet = getattr(torch.ops.aten, name, None)
    schemas = [getattr(packet, each)._schema for each in packet.overloads()] if packet else []
    return [
        [
            ("input" if each.name == "self" else each.name, each.default_value)
            for each in schema.arguments
            if not each.kwarg_only
        ]
        for schema in schemas
    ]


def respellings(call, info):
    """Yield other ways to write a call, each after the name of its kind. Many are not valid."""
    function, args, kwargs = call
    name = function.__name__
    for parameters in parameter_lists(function, name):
        given = dict(zip(dict(parameters), args, strict=False)) | kwargs
        if len(given) < len(args) + len(kwargs):
            continue
        count = max((at for at, (key, _) in enumerate(parameters, 1) if key in given), default=0)
        ordered = tuple(given.get(*parameter) for parameter in parameters[:count])
        rest = {key: value for key, value in given.items() if key not in dict(parameters)}
        yield "by position", Call(function, ordered, rest)
        yield "through torch.ops", Call(getattr(torch.ops.aten, name, None), ordered, rest)
        yield "by keyword, in reverse", Call(function, (), dict(reversed(given.items())))
        for start in (0, 1):  # A method's tensor cannot be a keyword.
            renamed = {NUMPY_NAMES.get(k, k): value for k, value in list(given.items())[start:]}
            if renamed.keys() - given.keys():
                yield "with NumPy's names", Call(function, args[:start], renamed)
        if name == "where" and len(ordered) == 3:
            yield "as a method", Call(Tensor.where, (ordered[1], ordered[0], ordered[2]), {})
    yield "as a method", Call(getattr(Tensor, name, None), args, kwargs)
    yield "in place", Call(getattr(Tensor, f"{name}_", None), args, kwargs)
    for alias in info.aliases:
        yield f"as {alias.name}", Call(alias.op, args, kwargs)
    yield "with NumPy's integers", Call(function, *replaced((args, kwargs), int, np.int64))
    if args and isinstance(args[-1], tuple | list):
        yield "with a list spread out", Call(function, (*args[:-1], *args[-1]), kwargs)
    if scale := [kwargs[key] for key in ("alpha", "value") if key in kwargs]:
        beta = [kwargs["beta"]] if "beta" in kwargs else []
        yield "in a deprecated order", Call(function, (*beta, *args[:1], *scale, *args[1:]), {})


def calls_of(info, most):
    """Yield the call, tensors and results of up to `most` of an op's samples, spread evenly."""
    dtypes = [d for d in (torch.float64, torch.int64) if d in info.supported_dtypes("cpu")]
    usable = []
    for sample in info.sample_inputs("cpu", dtypes[0]) if dtypes else ():
        tensors = tree_leaves((sample.input, sample.args, sample.kwargs))
        tensors = [each for each in tensors if isinstance(each, Tensor)]
        # A sample whose tensors are single numbers, or are empty, has nothing to reorder.
        if all(map(is_plain, tensors)) and any(each.numel() > 1 for each in tensors):
            usable.append((sample, tensors))
    # Many entries wrap their op, to set a seed or to call a method. The op itself is tried first.
    public = reduce(lambda owner, name: getattr(owner, name, None), info.name.split("."), torch)
    functions = public, getattr(Tensor, info.name, None), info.op
    for sample, tensors in random.sample(usable, min(most, len(usable))):
        slots = map(Slot, range(len(tensors)))
        arguments = (sample.input, *sample.args), sample.kwargs
        args, kwargs = replaced(arguments, Tensor, lambda _, slots=slots: next(slots))
        for function in filter(callable, functions):
            call = Call(function, args, kwargs)
            with suppress(Exception):
                call.run(tensors)
                break
        if results := results_of(call, tensors):
            yield call, tensors, results


def check_op(info, most, most_respelled):
    """Yield the spelling, the verdict and a description of each checked call of one op.

    Args:
        most: How many samples to check.
        most_respelled: How many of them to check in each other kind of spelling.
    """
    respelled, verdicts = Counter(), Counter()
    for call, tensors, results in calls_of(info, most):
        if verdicts == {FIXED: MOST_WITHOUT_GROUPS}:
            break
        shapes = [tuple(each.shape) for each in tensors]
        verdict, groups = check(call, tensors)
        verdicts[verdict] += 1
        yield "as given", verdict, f"{call} on {shapes}: {groups}"
        if len(results) > 1:  # Unused indices, as from `max`, leave more groups free.
            yield "first result only", check(call, tensors, 1)[0], f"{call} on {shapes}"
        seen = {str(call)}
        for kind, other in respellings(call, info):
            # A sample without free groups tells less, so it does not use up the others' share.
            key = kind, verdict
            is_due = respelled[key] < (most_respelled if verdict == SAME else 1)
            if is_due and str(other) not in seen and gives(other, tensors, results):
                seen.add(str(other))
                respelled[key] += 1
                found, others = check(other, tensors)
                if found in (SAME, FIXED) and verdict in (SAME, FIXED) and others != groups:
                    found, others = INCONSISTENT, f"{others} where {call} has {groups}"
                yield kind, found, f"{other} on {shapes}: {others}"


def work(globs, most, most_respelled, share=0, shares=1):
    """Return the op's name, spelling, verdict and description for each call in one job's share.

    This changes torch's test library and global flags, so it needs a process of its own.
    """
    from torch.testing._internal import common_methods_invocations as samples

    # A random op is recognized by the generator's state, which this wrapper would put back.
    samples.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    torch.set_num_threads(1)
    chosen = [
        info
        for info in samples.op_db
        if any(fnmatch(info.name, glob) for glob in globs)
        and not any(fnmatch(info.name, glob) for glob in UNINITIALIZED)
    ]
    results = []
    for info in chosen[share::shares]:
        random.seed(0)
        torch.manual_seed(0)
        results += [(info.full_name, *each) for each in check_op(info, most, most_respelled)]
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"], help="such as 'nn.functional.*'")
    parser.add_argument("--most", type=int, default=8, help="samples for each op")
    parser.add_argument("--respelled", type=int, default=1, help="samples for each spelling")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    settings = options.globs, options.most, options.respelled
    with ThreadPoolExecutor(options.jobs) as pool:
        parts = pool.map(lambda at: alone(work, *settings, at, options.jobs), range(options.jobs))
        results = [result for part in parts for result in part]
    counts, failures = Counter(), {}
    for name, spelling, verdict, description in results:
        counts[verdict, spelling in ("as given", "first result only")] += 1
        if verdict in FAILURES:
            failures.setdefault((name, spelling, verdict), description)
    for key, description in failures.items():
        print(f"{', '.join(key)}: {description}")
    checked = {name for name, *_ in results}
    followed = {name for name, _, verdict, _ in results if verdict == SAME}
    print(f"\n{len(results):,} calls of {len(checked)} ops; {len(followed)} ops have free groups\n")
    print("| calls that | samples | other spellings |\n|---|---:|---:|")
    for verdict in (SAME, FIXED, *FAILURES):
        print(f"| {verdict} | {counts[verdict, True]:,} | {counts[verdict, False]:,} |")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
