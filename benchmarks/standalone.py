"""Compare standalone parts with the zoo's models: python -m benchmarks.standalone [GLOB ...]

Each model's middle layer is extracted and compared with a forward hook: as traced, at another
batch size, at another resolution or length, in a process without modflow, and in train mode.
With --compilers (best with --every 4) the parts go through torch.export and torch.compile, with
--onnx four parts run in ONNX Runtime, and with --speed it times.
--tails checks the rest of each model from a cut near its middle.
Exits with 1 if any result is wrong or any check fails.
"""

import argparse
import inspect
import io
import math
import random
import subprocess
import sys
import tempfile
from collections import Counter
from functools import cache, partial
from pathlib import Path

import numpy
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import modflow
from benchmarks import catalog, oracle
from benchmarks.extraction import (
    FAILED,
    REFUSED,
    RIGHT,
    TIMED,
    WRONG,
    call,
    hooked,
    inputs_of,
    middle_cut,
    middle_layer,
    other_batch,
    other_size,
    seconds,
)
from benchmarks.isolation import over_zoo

AS_THE_MODEL = "fails, as the whole model does"
UNLIKE_THE_MODEL = "fails though the whole model manages"
TRACED, BATCH, SIZE = "as traced", "another batch", "another size"
LOADED, TRAIN = "loaded without modflow", "train mode"
ONNX_OUTPUTS = {
    "resnet18": ["layer3"],
    "dinov2": ["encoder.layer.5"],
    "bert": ["encoder.layer.5"],
    "UNet": ["down.0", "down.1", "down.2", "down.3"],
}
# Reads the path of a saved part and its arguments, and answers with an empty line or an error.
WORKER = """
import sys
sys.modules["modflow"] = None
answers, sys.stdout = sys.stdout, sys.stderr
import torch
torch.set_num_threads(1)

@torch.no_grad()
def run(path):
    part, args, kwargs = torch.load(path, weights_only=False)
    torch.manual_seed(0)
    torch.save(part(*args, **kwargs), path)

for line in sys.stdin:
    try:
        run(line.rstrip())
        print(file=answers, flush=True)
    except Exception as error:
        print(ascii(error).replace("\\n", " "), file=answers, flush=True)
"""


class Reseeding(TorchDispatchMode):
    """Reseed before every random kernel, so that a draw does not depend on the earlier ones.

    A part skips the layers that its output does not need, and their random draws with them.
    """

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.nondeterministic_seeded in func.tags:
            torch.default_generator.manual_seed(0)
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed(0)
        return func(*args, **kwargs or {})


def reseeded(function, *args, **kwargs):
    random.seed(0)
    numpy.random.seed(0)  # wav2vec2 masks time steps with NumPy's generator
    with Reseeding():
        return function(*args, **kwargs)


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def verdict(compute, expected, atol=1e-5):
    """Compare what `compute()` returns with a list of tensors. Return the outcome and a reason."""
    try:
        actual = oracle.tensors(compute())
    except Exception as error:
        is_refusal = isinstance(error, AssertionError) and "standalone part" in str(error)
        return REFUSED if is_refusal else FAILED, describe(error)
    try:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=atol, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return WRONG, describe(error)
    return RIGHT, ""


def extracted(traced, outputs, inputs=None):
    """Return a standalone part and None, or None and the outcome of the attempt."""
    try:
        return traced.extract(outputs, inputs, standalone=True), None
    except modflow.ModflowError as error:
        return None, (REFUSED, describe(error))
    except Exception as error:
        return None, (FAILED, describe(error))


@cache
def worker():
    """Start the process that cannot import modflow. It ends when this one closes its input."""
    command = [sys.executable, "-W", "ignore", "-c", WORKER]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def run_without_modflow(part, args, kwargs):
    """Save the part, and return its result in the process that cannot import modflow."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "part.pt"
        torch.save((part, args, kwargs), path)
        print(path, file=worker().stdin, flush=True)
        answer = worker().stdout.readline()
        if not answer:
            status = worker().wait()
            worker.cache_clear()
            raise RuntimeError(f"the process without modflow ended with {status}")
        if answer.strip():
            raise RuntimeError(answer)
        return torch.load(path, weights_only=False)


def can_be_saved(model):
    """Tell whether torch can pickle the whole model. It refuses a parametrized module."""
    try:
        torch.save(model, io.BytesIO())
    except Exception:
        return False
    return True


def shapes(inputs):
    return [tensor.shape for tensor in oracle.tensors(inputs)]


def check(name):
    model, args, kwargs = catalog.build(name)
    traced = modflow.trace(model, input_data=args, input_kwargs=kwargs)
    layer = middle_layer(traced.layer_graph())
    part, problem = extracted(traced, layer)
    found, expected = {}, {}
    inputs = {TRACED: (args, kwargs), BATCH: other_batch(args, kwargs)}
    if shapes(smaller := other_size(args, kwargs)) != shapes(inputs[TRACED]):
        inputs[SIZE] = smaller

    def compare(label, given, named, run=call):
        # Only a run to the end tells whether the whole model takes another size.
        reference = partial(hooked, model, layer, stop=label != SIZE)
        try:
            expected[label] = oracle.tensors(run(reference, given, named))
        except Exception:
            if label == TRACED:
                raise
            return  # The model does not take this input, as a detector in train mode needs targets.
        found[label] = problem or verdict(partial(run, part, *given, **named), expected[label])

    for label, (given, named) in inputs.items():
        compare(label, given, named)
    if part is not None:
        label = BATCH if found.get(BATCH) == (RIGHT, "") else TRACED
        found[LOADED] = verdict(partial(run_without_modflow, part, *inputs[label]), expected[label])
        if found[LOADED][0] == FAILED and not can_be_saved(model):
            found[LOADED] = AS_THE_MODEL, found[LOADED][1]
        part.train()
    model.train()  # This comes last, because it changes batch norm statistics.
    compare(TRAIN, *inputs[BATCH], run=partial(reseeded, call))
    return found


def check_tail(name):
    """Give a standalone tail what a hook sees at its cut, and the model inputs that it takes."""
    model, args, kwargs = catalog.build(name)
    traced = modflow.trace(model, input_data=args, input_kwargs=kwargs)
    cut, _ = middle_cut(traced, "<output>")
    if cut is None:
        return {}
    tail, problem = extracted(traced, "<output>", cut)
    names, found = [node.target for node in traced.graph.find_nodes(op="placeholder")], {}
    for label, given, named, whole, _ in inputs_of(model, cut, args, kwargs):
        if tail is not None:
            inputs = dict(zip(names, given, strict=False)) | named
            taken = [inputs[x.target] for x in tail.graph.find_nodes(op="placeholder")[1:]]
            taken.insert(0, call(partial(hooked, model, cut, stop=True), given, named))
        found[f"tail{label}"] = problem or verdict(
            partial(call, tail, *taken), oracle.tensors(whole)
        )
    return found


def batches(args, kwargs):
    """Return batches of two and of three, and the dynamic shapes to export the first with.

    The length of a list, such as a detector's images, cannot be dynamic, and stays at two.
    """
    two, dynamic = other_batch(args, kwargs), torch.export.ShapesCollection()

    def extended(double, single):
        if not isinstance(double, Tensor) or double.shape == single.shape:
            return double
        dynamic[double] = {0: torch.export.Dim.AUTO}
        return torch.cat([double, single])

    three = tree_map(extended, two, (args, kwargs), is_leaf=lambda value: isinstance(value, list))
    return two, three, dynamic


def check_compilers(name):
    model, args, kwargs = catalog.build(name)
    traced = modflow.trace(model, input_data=args, input_kwargs=kwargs)
    part, problem = extracted(traced, middle_layer(traced.layer_graph()))
    two, three, dynamic = batches(args, kwargs)
    takes_cache = "use_cache" in inspect.signature(model.forward).parameters
    no_cache = {"use_cache": False} if takes_cache else {}

    def exported(module, extra):
        return torch.export.export(module, two[0], two[1] | extra, dynamic_shapes=dynamic).module()

    def compiled(module, extra):
        torch.compiler.reset()
        return torch.compile(module, fullgraph=True, backend="eager")

    def attempt(convert, inputs, module, extra):
        given, named = inputs[0], inputs[1] | extra
        eager = []
        outcome = verdict(lambda: eager.extend(oracle.tensors(call(module, *given, **named))), [])
        if outcome[0] != RIGHT:
            return outcome
        outcome, why = verdict(lambda: call(convert(module, extra), *given, **named), eager)
        # An assertion that the eager call passed is no refusal once the part is converted.
        return FAILED if outcome == REFUSED else outcome, why

    found = {}
    for tool, convert, inputs in (
        ("torch.export, dynamic batch", exported, three),
        ("torch.compile, fullgraph", compiled, two),
    ):
        outcome, why = problem or attempt(convert, inputs, part, {})
        if outcome == FAILED and part is not None:
            manages = attempt(convert, inputs, model, no_cache)[0] == RIGHT
            outcome = UNLIKE_THE_MODEL if manages else AS_THE_MODEL
        found[tool] = outcome, why
    return found


def full_size(name):
    """Return a model at its published size, in eval mode, with an example input."""
    import torchvision
    import transformers

    if name == "UNet":
        model, (x,), _ = catalog.build("networks:UNet")
        return model, x
    if name in ("bert", "dinov2", "gpt2"):
        config = transformers.AutoConfig.for_model(name, use_cache=False)
        model = transformers.AutoModel.from_config(config)
    else:
        model = torchvision.models.get_model(name)
    is_text = name in ("bert", "gpt2")
    return model.eval(), torch.randint(999, (1, 128)) if is_text else torch.randn(catalog.IMAGE)


def check_onnx(name):
    import onnxruntime

    torch.manual_seed(0)
    model, x = full_size(name)
    kwargs = {"attention_mask": (torch.arange(128) < 100).long()[None]} if name == "bert" else {}
    outputs = ONNX_OUTPUTS[name]
    traced = modflow.trace(model, input_data=(x,), input_kwargs=kwargs)
    part, problem = extracted(traced, outputs if len(outputs) > 1 else outputs[0])
    two, three, dynamic = batches((x,), kwargs)

    def run():
        options = {"dynamic_shapes": dynamic.dynamic_shapes(part, *two), "verbose": False}
        program = torch.onnx.export(part, two[0], kwargs=two[1], dynamo=True, **options)
        session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
        pairs = zip(session.get_inputs(), tree_leaves(three), strict=True)
        results = session.run(None, {each.name: tensor.numpy() for each, tensor in pairs})
        return [torch.from_numpy(result) for result in results]

    expected = [call(partial(hooked, model, each, stop=True), *three) for each in outputs]
    # ONNX Runtime has its own kernels, which round differently.
    return {f"ONNX, {name}": problem or verdict(run, oracle.tensors(expected), atol=1e-4)}


def timings(name):
    model, x = full_size(name)
    traced = modflow.trace(model, input_data=x)
    cut, _ = middle_cut(traced, "<output>")
    part = traced.extract(cut, standalone=True)
    with torch.no_grad():
        calls = lambda: part(x), lambda: hooked(model, cut, (x,), stop=True)
        ours, theirs = seconds(*calls, repeats=41)
    times = f"{ours * 1e3:,.1f} ms | {theirs * 1e3:,.1f} ms | {ours / theirs - 1:+.1%}"
    return f"| {name} | `{cut}` | {times} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"], help="such as 'timm:*'")
    modes = parser.add_mutually_exclusive_group()
    for flag in ("--compilers", "--onnx", "--speed", "--tails"):
        modes.add_argument(flag, action="store_true")
    parser.add_argument("--every", type=int, default=1, help="take every nth model")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    if options.speed:
        torch.set_num_threads(1)
        print("| model | cut | standalone part | model, stopped by a hook | difference |")
        print(f"|---|---{'|---:' * 3}|")
        for name in TIMED:
            print(timings(name), flush=True)
        return 0
    if options.onnx:
        function, names = check_onnx, list(ONNX_OUTPUTS)
    else:
        checks = {"compilers": check_compilers, "tails": check_tail}
        function = next((each for flag, each in checks.items() if getattr(options, flag)), check)
        names = catalog.matching(options.globs)[:: options.every]
    if not names:
        parser.error(f"no model matches {' '.join(options.globs)}")
    # Each batch pays for importing the libraries, so batches are large.
    batch = min(40, math.ceil(len(names) / options.jobs))
    counts = {}
    for name, found in over_zoo(function, names, options.jobs, batch):
        if isinstance(found, str):
            found = {"the check itself": (FAILED, found)}
        keys = {}
        for key, (outcome, why) in found.items():
            counts.setdefault(key, Counter())[outcome] += 1
            if outcome != RIGHT:
                keys.setdefault(f"{outcome}: {why}", []).append(key)
        for text, shared in keys.items():
            print(f"{name}: {'; '.join(shared)}: {text}", flush=True)
    outcomes = [RIGHT, REFUSED, AS_THE_MODEL, UNLIKE_THE_MODEL, FAILED, WRONG]
    print(f"\n| of {len(names)} models | {' | '.join(outcomes)} |\n|---{'|---:' * len(outcomes)}|")
    for key, count in counts.items():
        print(f"| {key} | {' | '.join(str(count[outcome]) for outcome in outcomes)} |")
    total = sum(counts.values(), Counter())
    return int(any(total[outcome] for outcome in (FAILED, WRONG, UNLIKE_THE_MODEL)))


if __name__ == "__main__":
    sys.exit(main())
