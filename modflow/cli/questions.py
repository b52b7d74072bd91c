"""The subcommands that ask a question, such as `producers` or `stages`.

Each calls the method of `LayerGraph` or `Trace` that has the answer, and formats the result both as
data for `--json` and as lines of text. `main.py` prints one of the two.
"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from modflow.channels import ChannelGroup
from modflow.graph import LayerGraph
from modflow.positions.results import Mixing, ReceptiveField
from modflow.traced import Trace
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


def answer_of_trace(traced: Trace, args: Namespace) -> Answer:
    """Return the answer to a subcommand that needs the model itself."""
    if args.command == "channels":
        return _channels(traced.channel_groups(), with_fixed=args.fixed or args.json)
    if args.command == "fields":
        return _fields(traced.receptive_fields(args.follow))
    places = traced.mixing(args.dim, causal=args.causal, input=args.follow)
    return _mixing(places, args.dim, causal=args.causal)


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


def _channels(groups: list[ChannelGroup], *, with_fixed: bool) -> Answer:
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


def _mixing(places: list[Mixing], dim: int, *, causal: bool) -> Answer:
    """Return the places where positions mix. If there is none, a note says so."""
    clean = "no later position reaches an earlier one" if causal else "no positions mix"
    notes = [] if places else [f"{clean} along dimension {dim}"]
    return Answer(list(map(asdict, places)), list(map(str, places)), notes)


def _fields(found: dict[str, ReceptiveField]) -> Answer:
    """Return the size and the stride of each call's receptive field."""

    def text(numbers: Iterable[float | None], unbounded: str) -> str:
        return "×".join(unbounded if number is None else str(number) for number in numbers)

    rows = [[call, text(x.size, "all"), text(x.stride, "-")] for call, x in found.items()]
    notes = [] if found else ["no module's result lies on the input's grid"]
    lines = _aligned([["call", "size", "stride"], *rows]) if rows else []
    return Answer({call: field._asdict() for call, field in found.items()}, lines, notes)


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
