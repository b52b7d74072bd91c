"""Trace each architecture of transformers with no input: python -m benchmarks.architectures [GLOB]

Each is built on `meta` from its default config. A graph is whole if it has shapes, each model
inside it ran, and the layers that did not hold at most 5% of the parameters. Exits with 1 if under
75% are, or if a graph has lost a part without a note.
"""

import argparse
import signal
import sys
from collections import Counter
from fnmatch import fnmatch

import torch

import modflow
from benchmarks.isolation import over_zoo

WHOLE, NOTED, SILENT = "whole", "lost a part, with a note", "lost a part, in silence"
FAILED, UNBUILT = "failed, or has no shapes", "cannot be built"
PATIENCE = 60  # seconds


class OutOfTime(BaseException):
    pass


def out_of_time(*_):
    raise OutOfTime


def check(model_type):
    import transformers

    try:
        config = transformers.AutoConfig.for_model(model_type)
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(config)
    except Exception as error:
        return UNBUILT, repr(error)[:100]
    signal.signal(signal.SIGALRM, out_of_time)
    signal.alarm(PATIENCE)
    try:
        graph = modflow.layer_graph(model)
    except (modflow.ModflowError, OutOfTime) as error:
        return FAILED, " ".join(str(error).split())[:400] or "out of time"
    finally:
        signal.alarm(0)
    if graph.graph["run"] == "symbolic":
        return FAILED, "symbolic"
    used = set(graph.parameter_names(list(graph)))
    idle = {name: held.numel() for name, held in model.named_parameters() if name not in used}
    share = sum(idle.values()) / max(1, graph.graph["params"])
    towers = [part for part in model.modules() if isinstance(part, transformers.PreTrainedModel)]
    ran = {id(model.get_parameter(name)) for name in used}
    if share <= 0.05 and all(ran & set(map(id, tower.parameters())) for tower in towers):
        return WHOLE, ""
    notes = [note for note in graph.graph["notes"] if "never ran" in note]
    return (
        NOTED if notes else SILENT,
        f"{share:.0%}: {(notes or [max(idle, key=idle.get)])[0][:500]}",
    )


def main():
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"], help="such as 'llava*'")
    parser.add_argument("--every", type=int, default=1, help="take every nth architecture")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    names = [name for name in MODEL_MAPPING_NAMES if any(fnmatch(name, g) for g in options.globs)]
    names, counts = names[:: options.every], Counter()
    for name, found in over_zoo(check, names, options.jobs, batch=40):
        outcome, why = (FAILED, found) if isinstance(found, str) else found
        counts[outcome] += 1
        if outcome != WHOLE:
            print(f"{name}: {outcome}: {why}", flush=True)
    print(f"\n| of {len(names)} architectures | |\n|---|---:|")
    for outcome in (WHOLE, NOTED, SILENT, FAILED, UNBUILT):
        print(f"| {outcome} | {counts[outcome]} |")
    return int(counts[WHOLE] < 0.75 * (len(names) - counts[UNBUILT]) or counts[SILENT] > 0)


if __name__ == "__main__":
    sys.exit(main())
