"""Trace the zoo and prove each graph: python -m benchmarks.zoo [GLOB ...] [--tools ...]

Exits with 1 unless every model traces, agrees with autograd, gives the same graph with and without
computing and is left as it was, and at least 95% replay.
"""

import argparse
import hashlib
import json
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track

import modflow
from benchmarks import catalog, oracle
from benchmarks.isolation import alone

CHECKS = ("traces", "autograd", "same as real", "untouched", "replays")
PEERS = ("fx", "torchview", "torchlens")
BROKEN = "the check itself failed"


def digest(tensor):
    flat = tensor.detach().cpu().contiguous().view(-1)
    return hashlib.sha256(flat.view(torch.uint8).numpy()).digest()


def fingerprint(model):
    """What a tool may leave changed: attributes, flags, hooks, and every byte of the weights."""
    held = [*model.state_dict().items(), *model.named_buffers()]
    state = [(key, value.device, value.dtype, value.shape, digest(value)) for key, value in held]
    return state, [
        (type(m), m.training, sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
        for m in model.modules()
    ]


def contents(graph):
    return list(graph.nodes(data=True)), list(graph.edges(data=True))


def saved_ops(graph):
    with tempfile.TemporaryDirectory() as folder:
        graph.save(path := Path(folder) / "graph.json")
        return json.loads(path.read_text())["operations"]


def check(name):
    """For each check, None if it passed or else why not; and how the model was run."""
    model, args, kwargs = catalog.build(name)
    example = {"input_data": args, "input_kwargs": kwargs}
    before = fingerprint(model)
    try:
        graph = modflow.layer_graph(model, **example, reduce=False)
    except modflow.ModflowError as error:
        return dict.fromkeys(CHECKS, str(error)), None
    real = modflow.layer_graph(model, **example, reduce=False, run="real")
    found = {
        "traces": None,
        "untouched": None if fingerprint(model) == before else "the model changed",
    }
    is_same = contents(graph) == contents(real) and saved_ops(graph) == saved_ops(real)
    found["same as real"] = None if is_same else "a real run gives another graph"
    found["autograd"] = "; ".join(oracle.disagreements(model, graph, args, kwargs)[:3]) or None
    try:
        replayed = modflow.trace(model, **example).graph_module()
        found["replays"] = oracle.replay_mismatch(model, oracle.bare(replayed), args, kwargs)
    except modflow.ModflowError as error:
        found["replays"] = str(error)
    return found, {"run": graph.graph["run"], "notes": graph.graph["notes"]}


def try_peer(tool, name):
    model, args, kwargs = catalog.build(name)
    before = fingerprint(model)
    try:
        if tool == "fx":
            torch.fx.symbolic_trace(model)
        elif tool == "torchview":
            import torchview

            torchview.draw_graph(model, input_data=list(args) or kwargs, depth=99, device="cpu")
        else:
            import torchlens

            torchlens.trace(model, list(args), kwargs)
    except Exception as error:
        return {"traces": type(error).__name__, "untouched": "failed"}, None
    return {
        "traces": None,
        "untouched": None if fingerprint(model) == before else "the model changed",
    }, None


def work(tool, names):
    torch.set_num_threads(1)
    results = []
    for name in names:
        try:
            results.append((name, *(check(name) if tool == "modflow" else try_peer(tool, name))))
        except Exception as error:
            results.append((name, dict.fromkeys(CHECKS, f"{BROKEN}: {error!r}"), None))
    return results


def results_of(tool, names, jobs):
    batches = [names[at : at + 12] for at in range(0, len(names), 12)]
    with ThreadPoolExecutor(jobs) as pool:
        results = chain.from_iterable(pool.map(partial(alone, work, tool), batches))
        yield from track(results, tool, len(names), console=Console(stderr=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"], help="such as 'timm:*'")
    parser.add_argument(
        "--tools", nargs="+", choices=("modflow", *PEERS), default=["modflow", *PEERS]
    )
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--notes", action="store_true", help="print each graph's notes")
    options = parser.parse_args()
    names = catalog.matching(options.globs)
    passed = defaultdict(lambda: defaultdict(int))
    for tool in options.tools:
        for name, found, facts in results_of(tool, names, options.jobs):
            for key, problem in found.items():
                passed[tool][key] += problem is None
            for problem in dict.fromkeys(filter(None, found.values())):
                if tool == "modflow" or problem.startswith(BROKEN):
                    print(f"{name}: {problem}", flush=True)
            if facts:
                passed[tool]["without computing"] += facts["run"] == "shapes"
                passed[tool]["with notes"] += bool(facts["notes"])
                for note in facts["notes"] if options.notes else ():
                    print(f"{name}: note: {note}", flush=True)

    print(f"\n| of {len(names)} models | {' | '.join(passed)} |\n|---{'|---:' * len(passed)}|")
    for key in (*CHECKS, "without computing", "with notes"):
        print(f"| {key} | {' | '.join(str(counts.get(key, '')) for counts in passed.values())} |")
    own = passed.get("modflow")
    needed = dict.fromkeys(CHECKS, len(names)) | {"replays": 0.95 * len(names)}
    return int(own is not None and any(own[key] < count for key, count in needed.items()))


if __name__ == "__main__":
    sys.exit(main())
