"""Running a command."""

from __future__ import annotations

import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any, TypeVar

from modflow import api
from modflow.cli.parser import build_parser
from modflow.cli.questions import Answer, answer, channels
from modflow.cli.values import parse_color_by, parse_inputs, parse_settings
from modflow.errors import PARTIAL_HINT, ModflowError
from modflow.formats import json_format, saving
from modflow.graph import LayerGraph, view_of
from modflow.render.text import terminal
from modflow.wording import printable

T = TypeVar("T")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 when `diff` finds a difference, or 2 after an error."""
    status = 0
    try:
        args = build_parser().parse_args(argv)
        text, status = _run(args)
        if text:
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except ModflowError as error:
        _tell(f"modflow: {error}".partition(f"\n{PARTIAL_HINT}")[0])  # that is for Python
        return 2
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    return status


def _run(args: Namespace) -> tuple[str, int]:
    if args.command == "show":
        return _show(args), 0
    if args.command == "channels":
        return _answer_text(_channels(args), args), 0
    graph = _graph(args.model, args)
    graphs = [graph, _graph(args.other, args)] if args.command == "diff" else [graph]
    _tell_notes(*graphs)
    if args.command == "diff":
        difference = api.diff(graphs[0], graphs[1], ignore=args.ignore, renames=args.renames)
        text = json.dumps(difference.to_dict()) if args.json else str(difference)
        return text, 1 if difference else 0
    return _answer_text(answer(graph, args), args), 0


def _answer_text(found: Answer, args: Namespace) -> str:
    for note in found.notes:
        _tell(f"note: {note}")
    return json.dumps(found.data) if args.json else "\n".join(map(printable, found.lines))


def _channels(args: Namespace) -> Answer:
    if _is_saved_graph(args.model):
        raise ModflowError(
            f"{args.model} is a saved graph, and channels needs the model. Name that instead."
        )

    def follow(*model: Any, **options: Any) -> Answer:
        traced = api.trace(*model, **options)
        found = channels(traced.channel_groups(), with_fixed=args.fixed or args.json)
        found.notes += traced.notes
        return found

    return _with_model(follow, args.model, args)


def _show(args: Namespace) -> str:
    for path in args.output:
        saving.check_destination(path)
    colored = [path for path in args.output if path.lower().endswith(saving.COLORED)]
    if args.color_by and not colored:
        raise ModflowError(
            "--color-by applies to a picture or the page. Add -o net.svg or -o net.html."
        )
    color_by = parse_color_by(args.color_by)
    graph = _graph(args.model, args)
    names = ("depth", "open", "fold", "reduce", "roll")
    if options := {name: getattr(args, name) for name in names if getattr(args, name) is not None}:
        graph = graph.view(**options)
    view = view_of(graph)
    for path in args.output:
        saving.save(
            graph, view, path, args.collapse, args.style, color_by if path in colored else None
        )
    if args.json:
        return json_format.dumps(view).rstrip()
    if not args.output:
        return terminal.for_stdout(graph, view, args.style, args.collapse)
    _tell_notes(graph)
    return "\n".join(f"wrote {printable(path)}" for path in args.output)


def _is_saved_graph(spec: str) -> bool:
    return spec.lower().endswith(".json") and not spec.startswith("hf:")


def _graph(spec: str, args: Namespace) -> LayerGraph:
    if not _is_saved_graph(spec):
        return _with_model(api.layer_graph, spec, args)
    is_default = (args.mode, args.run, args.layers) == ("eval", "auto", "stateful")
    is_given = args.input or args.dtype or args.arg or args.kwarg or args.method
    if args.command != "diff" and (is_given or not is_default):
        raise ModflowError(
            f"{spec} is a finished trace, so options for the model and its input do not "
            "apply. Leave them out, or trace the model again."
        )
    graph, limits = api.load(spec), parse_settings(args.limit, "--limit")
    return graph.view(limits=limits) if limits else graph


def _with_model(trace: Callable[..., T], spec: str, args: Namespace) -> T:
    input_size, dtypes = parse_inputs(args.input, args.dtype)
    arguments, limits = parse_settings(args.arg, "--arg"), parse_settings(args.limit, "--limit")
    keywords = parse_settings(args.kwarg, "--kwarg")

    from modflow.cli.models import method_of, opened  # imports torch

    trust = {"trust_pickle": args.trust_pickle, "trust_remote_code": args.trust_remote_code}
    # What the model prints must not end up in the answer.
    with redirect_stdout(sys.stderr), opened(spec, arguments, **trust) as model:
        return trace(
            method_of(model, args.method),
            input_size,
            input_kwargs=keywords,
            dtypes=dtypes,
            mode=None if args.mode == "keep" else args.mode,
            run=args.run,
            layers=args.layers,
            limits=limits,
        )


def _tell_notes(*graphs: LayerGraph) -> None:
    for note in dict.fromkeys(note for graph in graphs for note in graph.graph.get("notes", ())):
        _tell(f"note: {note}")


def _tell(message: str) -> None:
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)
