"""The default run beside a real one, on torch's own samples: python -m benchmarks.agreement [GLOB]

Each call from `op_db` and `module_db` is traced both ways: as it is, with other memory layouts,
with one operand of another dtype, and as the calls that torch lists as wrong. The two must give
the same edges, shapes, dtypes, layouts and shared memory, or both fail. Exits with 1 otherwise.
"""

import argparse
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from itertools import islice
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

import modflow
from benchmarks.isolation import alone
from modflow.tracing.runners import inference

SAME, REAL, DIFFERENT = "the same without computing", "the same by running for real", "different"
BALLAST = nn.Parameter(torch.zeros(2**18))  # enough for the default run to skip arithmetic


class Call(nn.Module):
    """Calls a function on operands whose floats come from weights, laid out as they were given."""

    def __init__(self, function, args, kwargs, report):
        super().__init__()
        self.ballast, self.function, self.report = BALLAST, function, report
        self.memory, self.layouts = nn.ParameterList(), {}
        self.given = lambda: (args, kwargs)
        for tensor in filter(is_dense_float, tree_leaves((args, kwargs))):
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            layout = tensor.shape, tensor.stride(), tensor.storage_offset()
            self.layouts[id(tensor)] = len(self.memory), layout
            self.memory.append(tensor.detach().as_strided((size,), (1,), 0).clone())

    def forward(self):
        def computed(item):
            if id(item) not in self.layouts:
                return item
            position, layout = self.layouts[id(item)]
            return (self.memory[position] * 1).as_strided(*layout)

        args, kwargs = tree_map(computed, self.given())
        result = self.function(*args, **kwargs)
        made = [item for item in tree_leaves(result) if isinstance(item, Tensor)]
        operands = list(filter(is_dense_float, tree_leaves((args, kwargs))))
        self.report([layout_of(tensor, operands) for tensor in made])
        return made


def is_dense_float(item):
    return type(item) is Tensor and item.layout is torch.strided and item.is_floating_point()


def layout_of(tensor, operands):
    if tensor.layout is not torch.strided or not tensor.numel():
        return tuple(tensor.shape), tensor.dtype
    strides = [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    with torch._C.DisableTorchFunction():
        shared = [tensor.untyped_storage() is each.untyped_storage() for each in operands]
    return tuple(tensor.shape), tensor.dtype, strides, shared


def outcome(function, args, kwargs, run, mode):
    seen = []
    model = Call(function, args, kwargs, lambda layouts: seen.append(layouts))
    try:
        graph = modflow.layer_graph(model, input_data=(), run=run, reduce=False, mode=mode)
    except modflow.TraceError as error:
        return "error", error.partial.graph["run"]
    return (list(graph.edges), seen[-1]), graph.graph["run"]


def compare(function, args, kwargs, mode="eval"):
    """A verdict for the default run, and one for the path that it takes with large tensors."""
    expected, _ = outcome(function, args, kwargs, "real", mode)
    verdicts = []
    for largest in (inference.LARGEST_DUMMY, 0):
        with mock.patch.object(inference, "LARGEST_DUMMY", largest):
            found, run = outcome(function, args, kwargs, "auto", mode)
        verdict = DIFFERENT if found != expected else REAL if run == "real" else SAME
        verdicts.append((verdict, f"{found} where a real run gives {expected}"))
    return verdicts


def variants(args, kwargs):
    """The call itself, then with each of three things changed where it can be."""
    yield "as given", args, kwargs
    floats = list(filter(is_dense_float, tree_leaves((args, kwargs))))

    def changed(chosen, change):
        return tree_map(lambda t: change(t) if any(t is c for c in chosen) else t, (args, kwargs))

    if images := [tensor for tensor in floats if tensor.dim() == 4]:
        yield "channels-last", *changed(images, lambda t: t.to(memory_format=torch.channels_last))
    if floats and floats[0].dim() > 1:
        yield "transposed", *changed(floats[:1], lambda t: t.mT.contiguous().mT)
    if len(floats) > 1:
        yield "mixed dtypes", *changed(floats[-1:], Tensor.double)


def op_calls(info, most):
    if torch.float32 in info.supported_dtypes("cpu"):
        samples = list(info.sample_inputs("cpu", torch.float32))
        for sample in samples[:: max(1, -(-len(samples) // most))]:
            for label, args, kwargs in variants((sample.input, *sample.args), sample.kwargs):
                yield label, info.op, args, kwargs, "eval"
    for wrong in islice(info.error_inputs("cpu"), most) if info.error_inputs_func else ():
        sample = wrong.sample_input
        yield "wrong", info.op, (sample.input, *sample.args), sample.kwargs, "eval"


def module_calls(info, most):
    for mode in ("eval", "train") if info.train_and_eval_differ else ("eval",):
        samples = info.module_inputs_func(info, "cpu", torch.float32, False, mode == "train")
        for sample in samples[:: max(1, -(-len(samples) // most))]:
            if sample.forward_input is not None:
                built, given = sample.constructor_input, sample.forward_input
                module = info.module_cls(*built.args, **built.kwargs)
                for label, args, kwargs in variants(given.args, given.kwargs):
                    yield label, module, args, kwargs, mode


def databases():
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    ops = {f"op:{info.full_name}": (op_calls, info) for info in op_db}
    return ops | {f"module:{info.name}": (module_calls, info) for info in module_db}


def work(globs, most, share=0, shares=1):
    """For each call: its name, its variant and its two verdicts."""
    torch.set_num_threads(1)
    results = []
    chosen = [item for item in databases().items() if any(fnmatch(item[0], g) for g in globs)]
    for name, (calls, info) in chosen[share::shares]:
        torch.manual_seed(0)
        results += [(name, label, compare(*call)) for label, *call in calls(info, most)]
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"], help="such as 'op:nn.functional.*'")
    parser.add_argument("--most", type=int, default=10**6, help="samples for each op or module")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        parts = pool.map(
            lambda share: alone(work, options.globs, options.most, share, options.jobs),
            range(options.jobs),
        )
        results = [result for part in parts for result in part]
    counts, shown = Counter(), set()
    for name, label, verdicts in results:
        for path, (verdict, details) in zip(("small", "large"), verdicts, strict=True):
            counts[path, verdict] += 1
            if verdict == DIFFERENT and (name, label) not in shown:
                shown.add((name, label))
                print(f"{name}, {label}, {path}: {details}")
    print(f"\n| of {len(results):,} calls | small tensors | as if large |\n|---|---:|---:|")
    for verdict in (SAME, REAL, DIFFERENT):
        print(f"| {verdict} | {counts['small', verdict]:,} | {counts['large', verdict]:,} |")
    return int(bool(shown))


if __name__ == "__main__":
    sys.exit(main())
