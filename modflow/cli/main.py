"""The command's entry point: it gets a graph for MODEL, and prints or saves the answer.

Only the answer goes to stdout. Notes, errors and whatever the model prints go to stderr, so that
scripts can parse the output. torch is imported only when a model has to be traced.
"""

from __future__ import annotations

import json
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any, TypeVar

from modflow import api
from modflow.cli.parser import build_parser
from modflow.cli.questions import Answer, answer, answer_of_trace
from modflow.cli.values import parse_color_by, parse_inputs, parse_settings
from modflow.errors import PARTIAL_HINT, ModflowError
from modflow.formats import json_format, saving
from modflow.graph import LayerGraph, from_record, view_of
from modflow.render import labels
from modflow.render.text import terminal
from modflow.wording import printable

T = TypeVar("T")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status.

    The status is 0 after success, 1 when `diff` finds a difference or `mixing` a place, 2 after an
    error and 130 after Ctrl-C.
    """
    status = 0
    try:
        args = build_parser().parse_args(argv)
        text, status = _run(args)
        if text:
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except ModflowError as error:
        # The hint about `error.partial` is of no use in a shell.
        _print_to_stderr(f"modflow: {error}".partition(f"\n{PARTIAL_HINT}")[0])
        return 2
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    return status


def _run(args: Namespace) -> tuple[str, int]:
    """Carry out the subcommand, and return the text for stdout and the exit status."""
    if args.command == "show":
        return _show(args), 0
    if args.command in ("channels", "mixing", "fields"):
        found = _ask_model(args)
        return _answer_text(found, args), int(args.command == "mixing" and bool(found.data))
    if args.command == "diff":
        return _diff(args)
    graphs = [_graph(spec, args) for spec in (args.model, *_others(args))]
    _print_notes(*graphs)
    if args.command == "match":
        paired = api.match(graphs[0], graphs[1], given=dict(args.given))
        return json.dumps(paired.to_dict()) if args.json else str(paired), 0
    return _answer_text(answer(graphs[0], args), args), 0


def _others(args: Namespace) -> list[str]:
    """Return the second model of a subcommand that takes two."""
    return [args.other] if "other" in args else []


def _diff(args: Namespace) -> tuple[str, int]:
    """Compare two models, draw the result to each `--output`, and return its text and status."""
    for path in args.output:
        saving.check_destination(path, saving.DIFF_SUFFIXES)
    graphs = _graph(args.model, args), _graph(args.other, args)
    _print_notes(*graphs)
    difference = api.diff(*graphs, ignore=args.ignore, renames=args.renames)
    for path in args.output:
        difference.save(path)
        _print_to_stderr(f"wrote {path}")
    return json.dumps(difference.to_dict()) if args.json else str(difference), int(bool(difference))


def _answer_text(found: Answer, args: Namespace) -> str:
    """Print an answer's notes, and return the answer as JSON or as lines of text."""
    for note in found.notes:
        _print_to_stderr(f"note: {note}")
    return json.dumps(found.data) if args.json else "\n".join(map(printable, found.lines))


def _ask_model(args: Namespace) -> Answer:
    """Trace the model, and return the answer to a question that a saved graph cannot answer."""
    if _is_saved_graph(args.model):
        raise ModflowError(
            f"{args.model} is a saved graph, and {args.command} needs the model. Pass the model "
            "instead, as in file.py:Name."
        )

    def ask(*model: Any, **options: Any) -> Answer:
        traced = api.trace(*model, **options)
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", category=UserWarning)
            found = answer_of_trace(traced, args)
        found.notes += [*traced.notes, *dict.fromkeys(str(each.message) for each in caught)]
        return found

    found, notes = _trace_model(ask, args.model, args)
    found.notes += notes
    return found


def _show(args: Namespace) -> str:
    """Save the graph to each `--output`, and return the text for stdout.

    The destinations are checked first, so that a mistyped path does not cost a whole trace.
    """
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
            graph,
            view,
            path,
            args.collapse,
            args.style,
            color_by if path in colored else None,
            args.skips,
        )
    if args.json:
        return json_format.dumps(view).rstrip()
    if not args.output:
        return terminal.for_stdout(graph, view, args.style, args.collapse, args.skips)
    _print_notes(graph)
    return "\n".join(f"wrote {printable(path)}" for path in args.output)


def _is_saved_graph(spec: str) -> bool:
    return spec.lower().endswith(".json") and not spec.startswith("hf:")


def _graph(spec: str, args: Namespace) -> LayerGraph:
    """Return the graph for what was typed as MODEL, by loading a `.json` file or by tracing."""
    if not _is_saved_graph(spec):
        graph, notes = _trace_model(api.layer_graph, spec, args)
        if notes:  # In the record, they reach every view and saved file.
            view = view_of(graph)
            record = replace(view.record, notes=[*notes, *view.record.notes])
            graph = from_record(record, view.options, view.limits)
        return graph
    is_default = (args.mode, args.run, args.layers) == ("eval", "auto", "stateful")
    is_given = args.input or args.dtype or args.arg or args.kwarg or args.method
    if not _others(args) and (is_given or not is_default):
        raise ModflowError(
            f"{spec} is a saved graph, so options for the model and its input do not "
            "apply. Leave them out, or trace the model again."
        )
    graph, limits = api.load(spec), parse_settings(args.limit, "--limit")
    return graph.view(limits=limits) if limits else graph


def _trace_model(trace: Callable[..., T], spec: str, args: Namespace) -> tuple[T, list[str]]:
    """Build the model that `spec` names, and return the result of `trace` and notes on the model.

    `trace` takes the arguments of `modflow.layer_graph`, which are filled in from the flags.
    """
    input_size, dtypes = parse_inputs(args.input, args.dtype)
    arguments, limits = parse_settings(args.arg, "--arg"), parse_settings(args.limit, "--limit")
    keywords = parse_settings(args.kwarg, "--kwarg")

    from modflow.cli.models import method_of, with_model  # This imports torch.

    def trace_with_options(model: Any) -> T:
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

    trust = {"trust_pickle": args.trust_pickle, "trust_remote_code": args.trust_remote_code}
    with redirect_stdout(sys.stderr):  # What the model prints must not end up in the answer.
        return with_model(spec, arguments, trace_with_options, **trust)


def _print_notes(*graphs: LayerGraph) -> None:
    """Print the notes of these graphs to stderr, each distinct note once."""
    for note in dict.fromkeys(note for graph in graphs for note in labels.notes(graph)):
        _print_to_stderr(f"note: {note}")


def _print_to_stderr(message: str) -> None:
    """Print a message with its control characters escaped, except for the line breaks."""
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)
