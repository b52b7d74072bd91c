"""Port weights between libraries, and prove the result: python -m benchmarks.porting [GLOB ...]

Each family's weights are converted in every direction, loaded strictly, and both outputs compared
with torch alone. `compare` must come to the same verdict. With --scrambled, each zoo model is
matched with its own graph under random names. With --speed it times two weightless Llamas.
Exits with 1 if any result is wrong.
"""

import argparse
import json
import random
import sys
import tempfile
import warnings
from collections import Counter
from fnmatch import fnmatch
from itertools import permutations
from pathlib import Path

import torch

import modflow
from benchmarks import catalog, families, oracle
from benchmarks.extraction import call, seconds
from benchmarks.isolation import over_zoo
from benchmarks.pruning import calibrate, randomize

SAME, REFUSED, DIFFERENT = "same output", "refused", "other output"
# By the outcome, and by whether `compare` names a divergence.
_WRONG_VERDICTS = {(SAME, True): "false alarm", (DIFFERENT, False): "missed divergence"}


def port(family):
    """Return the outcome and a remark for each direction between a family's implementations."""
    torch.manual_seed(0)
    x, builders = families.FAMILIES[family]()
    models = {library: build().eval() for library, build in builders.items()}
    traces = {library: modflow.trace(model, input_data=x) for library, model in models.items()}
    found = {}
    for source, target in permutations(models, 2):
        first, second = calibrate(randomize(models[source]), (x,), {}), models[target]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", UserWarning)
                state = modflow.match(traces[source], traces[target]).convert(first.state_dict())
        except (modflow.ModflowError, UserWarning) as error:
            found[f"{source} → {target}"] = REFUSED, str(error), 0
            continue
        second.load_state_dict(state)
        ours, theirs = (oracle.tensors(call(model, x))[0].flatten() for model in (first, second))
        error = float((ours - theirs).norm() / ours.norm())
        other_input = oracle.tensors(call(first, x.flip(-1)))[0].flatten()
        assert (ours - other_input).norm() > 0.003 * ours.norm(), "the signal has died out"
        result = modflow.compare(traces[source], traces[target])
        outcome = SAME if error < 1e-3 else DIFFERENT
        found[f"{source} → {target}"] = outcome, str(result.first or ""), error
    return found


def scrambled(graph):
    """Return a graph with random names and classes, and the new name of each node and tensor."""
    with tempfile.TemporaryDirectory() as folder:
        graph.save(path := Path(folder) / "graph.json")
        document, rng, renamed = json.loads(path.read_text("utf-8")), random.Random(0), {}

        def rename(name):
            path, colon, number = name.partition(":")
            if not path or path.startswith("<"):
                return name
            return renamed.setdefault(path, f"n{rng.getrandbits(48):x}") + colon + number

        keys = {}
        for row in document["modules"]:
            old, row["path"] = row["path"], row["path"] and rename(row["path"])
            row["classes"], row["forward_class"] = [f"C{rng.getrandbits(32):x}"], 0
            for name in row["names"] if old is not None else ():
                keys[f"{old}.{name}".lstrip(".")] = f"{row['path']}.{name}".lstrip(".")
        for row in document["calls"]:
            row["id"] = rename(row["id"])
        for row in document["steps"]:
            row["name"] = row["name"] if row["kind"] == "op" else rename(row["name"])
        path.write_text(json.dumps(document), "utf-8")
        return modflow.load(path), rename, keys


def check_scrambled(name):
    model, args, kwargs = catalog.build(name)
    graph = modflow.layer_graph(model, input_data=args, input_kwargs=kwargs)
    other, rename, keys = scrambled(graph)
    found = modflow.match(graph, other)
    for ours, theirs in found.pairs + found.choices:
        if sorted(map(rename, ours)) != sorted(theirs):
            return "wrong", f"{ours} is paired with {theirs}"
    state = {key: torch.rand(value.shape) for key, value in model.state_dict().items()}
    first_key = {}
    for key, value in model.state_dict(keep_vars=True).items():
        state[key] = state[first_key.setdefault(id(value), key)]
    converted = found.convert(state, strict=False)
    missing = []
    for key in state:
        if keys.get(key) in converted and not torch.equal(converted[keys[key]], state[key]):
            return "wrong", f"{key} has other values"
        missing += [key] * (keys.get(key) not in converted)
    if found.choices:
        return "a choice is reported", str(found.choices[0][0][:4])
    paired = [node for ours, _ in found.pairs for node in ours]
    if lost := [key for key in graph.parameter_names(paired) if key in missing]:
        return "a parameter that its layer does not use is left out", str(lost[:4])
    return ("unpaired", str(found.only_a[:4])) if found.only_a else ("right", "")


def timings():
    import transformers

    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 32064}
    with torch.device("meta"):
        llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
        fused = transformers.Phi3ForCausalLM(transformers.Phi3Config(**sizes))
    for label, models in (("two Llamas", (llama, llama)), ("Llama and Phi-3", (llama, fused))):
        graphs = [modflow.layer_graph(model, (1, 128)) for model in models]
        assert not modflow.match(*graphs).only_b
        tracing, matching = seconds(
            lambda models=models: [modflow.layer_graph(model, (1, 128)) for model in models],
            lambda graphs=graphs: modflow.match(*graphs),
            repeats=3,
        )
        print(f"{label}: traces {tracing:.2f} s, match {matching:.2f} s, {matching / tracing:.2f}×")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"], help="of families, or of zoo models")
    parser.add_argument("--scrambled", action="store_true")
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--jobs", type=int, default=2)
    options, counts = parser.parse_args(), Counter()
    if options.speed:
        return timings()
    if options.scrambled:
        for name, found in over_zoo(check_scrambled, catalog.matching(options.globs), options.jobs):
            outcome, why = ("failed", found) if isinstance(found, str) else found
            counts[outcome] += 1
            if why:
                print(f"{name}: {outcome}: {why}", flush=True)
    else:
        names = [x for x in families.FAMILIES if any(fnmatch(x, glob) for glob in options.globs)]
        for name, found in over_zoo(port, names, options.jobs, batch=4):
            rows = {"": ("failed", found, 0)} if isinstance(found, str) else found
            for direction, (outcome, why, error) in rows.items():
                counts[_WRONG_VERDICTS.get((outcome, bool(why)), outcome)] += 1
                print(f"{name}, {direction}: {outcome}, error {error:.1g} {why}", flush=True)
    print(*(f"{outcome}: {count}" for outcome, count in counts.items()), sep="\n")
    return int(any(counts[outcome] for outcome in ("wrong", "failed", *_WRONG_VERDICTS.values())))


if __name__ == "__main__":
    sys.exit(main())
