"""The subcommands that ask a question, such as `producers` or `stages`.

Each calls the method of `LayerGraph` that has the answer, and formats the result both as data for
`--json` and as lines of text. `main.py` prints one of the two.
"""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict, dataclass, field
from typing import Any

from modflow.channels import ChannelGroup
from modflow.graph import LayerGraph
from modflow.wording import bytes_text, macs_text, plural, shapes_text, some

_UNEVEN = 1.25  # A split gets a note if its largest stage exceeds the mean by this factor.


@dataclass
class Answer:
    """One answer in two forms, `data` for `--json` and `lines` otherwise, and notes for stderr."""

    data: Any
    lines: list[str]
    notes: list[str] = field(default_factory=list)


def answer(graph: LayerGraph, args: Namespace) -> Answer:
    """Return the answer to the subcommand in `args.command`."""
    match args.command:
        case "chains":
            runs = graph.chains(*args.classes)
            return Answer(runs, [" → ".join(run) for run in runs])
        case "fanouts":
            found = graph.fanouts(args.source, args.target)
            return Answer(found, [f"{source} → {', '.join(fed)}" for source, fed in found.items()])
        case "parameters":
            return _parameters(graph, args)
        case "unused":
            unused = graph.unused(grad=args.grad, loss=args.loss)
            return Answer(unused, _aligned([[path, reason] for path, reason in unused.items()]))
        case "cuts":
            return _cuts(graph)
        case "stages":
            return _stages(graph, args)
        case "find":
            nodes = graph.find(*args.pattern)
        case "producers" | "consumers":
            nodes = getattr(graph, args.command)(args.node, of=args.of)
        case "between":
            nodes = graph.between(args.a, args.b)
        case _:
            nodes = getattr(graph, args.command)(args.node)
    return Answer(nodes, nodes)


def _parameters(graph: LayerGraph, args: Namespace) -> Answer:
    """Return the parameter names, with a note if any is tied to a layer that was not chosen."""
    walks = [graph.upstream] * args.upstream + [graph.downstream] * args.downstream
    nodes = [node for walk in walks for name in args.nodes for node in walk(name)]
    names = graph.parameter_names(nodes if walks else args.nodes)
    plain = graph.view(depth=None, fold="exact", reduce=True, roll=False)
    chosen = set(nodes if walks else plain.find(*args.nodes, *(f"{n}.*" for n in args.nodes)))
    tied = [
        other
        for node in plain
        if node in chosen
        for other in plain.nodes[node]["tied"]
        if other not in chosen
    ]
    notes = (
        [f"some of these are also the weights of {some(list(dict.fromkeys(tied)))}"] if tied else []
    )
    return Answer(names, names, notes)


def channels(groups: list[ChannelGroup], *, with_fixed: bool) -> Answer:
    """Return the channel groups. The data has all, and the lines have fixed ones only if asked."""
    rows = [
        [
            group.name,
            plural(group.size, "unit"),
            plural(len(group.members), "member"),
            plural(group.params, "parameter"),
            macs_text(group.macs),
            f"fixed: {group.fixed}" if group.fixed else "",
        ]
        for group in groups
        if with_fixed or not group.fixed
    ]
    # `asdict` would be slow here, as it copies every list of indices.
    data = [vars(group) | {"members": list(map(vars, group.members))} for group in groups]
    hidden = len(groups) - len(rows)
    notes = [f"{plural(hidden, 'group')} cannot change; --fixed says why"] if hidden else []
    return Answer(data, _aligned(rows), notes)


def _cuts(graph: LayerGraph) -> Answer:
    """Return the places where the model can be split, each with the shape that crosses it."""
    cuts = graph.cuts()
    rows = [
        [
            cut.split_point or cut.before,
            shapes_text([cut.shape] if cut.shape else []),
            f"after {cut.after}",
        ]
        for cut in cuts
    ]
    return Answer([asdict(cut) for cut in cuts], _aligned(rows))


def _stages(graph: LayerGraph, args: Namespace) -> Answer:
    """Return the most even split, with notes if it is uneven or some costs are unknown."""
    stages = graph.stages(args.n, by=args.by, keep_whole=args.keep_whole)
    rows = [
        [
            f"stage {number}",
            plural(stage.params, "parameter"),
            bytes_text(stage.weight_bytes) if stage.weight_bytes else "",
            macs_text(stage.macs),
            plural(len(stage.nodes), "node"),
            f"from {stage.split_point or next(iter(stage.nodes), 'the input')}",
        ]
        for number, stage in enumerate(stages)
    ]
    sizes = [getattr(stage, "weight_bytes" if args.by == "bytes" else args.by) for stage in stages]
    notes = []
    if max(sizes) * len(sizes) > _UNEVEN * sum(sizes):
        largest = sizes.index(max(sizes))
        notes.append(
            f"the cuts allow no even split: by {args.by}, stage {largest} is "
            f"{max(sizes) * len(sizes) / sum(sizes):.1f} times the mean"
        )
    if args.by == "macs" and (unknown := graph.graph.get("unknown_costs")):
        notes.append(f"the cost of {', '.join(unknown)} is not known, and is left out")
    return Answer([asdict(stage) for stage in stages], _aligned(rows), notes)


def _aligned(rows: list[list[str]]) -> list[str]:
    """Return one line for each row, with the cells padded into left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
