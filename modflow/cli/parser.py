"""The command's arguments and help."""

from __future__ import annotations

import argparse
import re
from typing import NoReturn

from modflow import __version__
from modflow.errors import ModflowError, suggestion
from modflow.options import FOLDS, IGNORABLE, LAYER_POLICIES, MEASURES, RUNS, STYLES

_MODELS = """\
MODEL is one of:
  torchvision:resnet18, timm:convnext_tiny   built with random weights
  hf:openai/whisper-tiny, hf:./folder        built from the config, without weights
  package.module:Name, file.py:Name          a class, a factory or an instance
  'file.py:Net(Config(n=2))'                 a call, read in that file
  net.json                                   a saved graph
  net.pt                                     a pickled model, with --trust-pickle
"""
_RESNET = "torchvision:resnet18 -i 1,3,224,224"

# name: (what it answers, its arguments after MODEL, an example)
COMMANDS: dict[str, tuple[str, tuple[str, ...], str]] = {
    "show": ("print or save the graph", (), f"{_RESNET} -o resnet.html"),
    "producers": ("what feeds a node directly", ("node",), f"{_RESNET} layer1.1.conv1"),
    "consumers": ("what a node feeds directly", ("node",), f"{_RESNET} bn1"),
    "upstream": ("all that reaches a node or module", ("node",), f"{_RESNET} layer2"),
    "downstream": ("all that a node or module reaches", ("node",), f"{_RESNET} layer4"),
    "between": ("what lies on the way from A to B", ("a", "b"), f"{_RESNET} layer1 layer3"),
    "find": ("nodes by glob or class name", ("pattern",), f"{_RESNET} '*.downsample.*'"),
    "chains": ("runs that are safe to fuse", ("classes",), f"{_RESNET} Conv2d BatchNorm2d"),
    "fanouts": (
        "sources whose channels go to targets alone",
        ("source", "target"),
        "hf:openai-community/gpt2 LayerNorm Conv1D",
    ),
    "parameters": (
        "the parameters of nodes or modules",
        ("nodes",),
        f"{_RESNET} --upstream layer3",
    ),
    "unused": (
        "layers that do nothing, or parameters without a gradient",
        (),
        "torchvision:googlenet -i 1,3,224,224",
    ),
    "cuts": ("places where one activation carries everything", (), "hf:openai-community/gpt2"),
    "stages": ("the most even split into N stages", ("n",), "hf:openai-community/gpt2 4"),
    "channels": ("the groups of channels that can be pruned", (), _RESNET),
    "diff": ("what changed; exits 1 if anything did", ("other",), "net.json model.py:Net -i 1,8"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        wrong = re.search(r"invalid choice: '(.*?)' \(choose from (.*)\)", message)
        hint = suggestion(wrong[1], re.findall(r"[\w-]+", wrong[2])) if wrong else ""
        raise ModflowError(f"{message}.{hint} See `{self.prog} --help`.")


def build_parser() -> argparse.ArgumentParser:
    examples = (
        f"  modflow {name} {COMMANDS[name][2]}\n" for name in ("show", "chains", "stages", "diff")
    )
    parser = _Parser(
        prog="modflow",
        description="Which named layers of a PyTorch model connect.",
        epilog=f"{_MODELS}\nexamples:\n{''.join(examples)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"modflow {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (summary, positionals, example) in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=f"{_MODELS}\nexample:\n  modflow {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # or each new flag would break someone's abbreviation
        )
        command.add_argument("model", metavar="MODEL")
        for positional in positionals:
            command.add_argument(
                positional,
                metavar=positional.upper(),
                type=int if positional == "n" else str,
                nargs="+" if positional in ("pattern", "classes", "nodes") else None,
            )
        command.add_argument("--json", action="store_true", help="print JSON, for scripts")
        if name == "show":
            _add_view_options(command)
        _add_question_options(name, command)
        _add_trace_options(command)
    return parser


def _add_question_options(name: str, command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    if name == "parameters":
        add("--upstream", action="store_true", help="of all that reaches these instead")
        add("--downstream", action="store_true", help="of all that these reach instead")
    elif name == "unused":
        add("--grad", action="store_true", help="list the parameters that get no gradient")
        add(
            "--loss",
            action="append",
            metavar="OUTPUT",
            help="with --grad; repeatable (default: all)",
        )
    elif name == "stages":
        add("--by", choices=MEASURES, default="params", help="what to balance (default: params)")
        add(
            "--keep-whole",
            action="append",
            default=[],
            metavar="PATTERN",
            help="modules not to cut; repeatable",
        )
    elif name == "channels":
        add("--fixed", action="store_true", help="list the fixed groups too, with the reasons")
    elif name == "diff":
        add("--ignore", action="append", default=[], choices=IGNORABLE, help="repeatable")
        add("--renames", action="store_true", help="pair layers that have only another name")


def depth(text: str) -> int | str:
    """argparse puts this function's name into its error."""
    return text if text == "auto" else int(text)


def _add_view_options(command: argparse.ArgumentParser) -> None:
    add, switch = command.add_argument_group("view").add_argument, argparse.BooleanOptionalAction
    add(
        "-o",
        "--output",
        action="append",
        default=[],
        metavar="FILE",
        help="save as .json, .graphml, .txt, .dot, .mmd, .html, .svg, .png or .pdf; repeatable",
    )
    add("--style", choices=STYLES, default="flow", help="of the text (default: flow)")
    add(
        "--depth",
        type=depth,
        metavar="N",
        help="levels of module calls to open, or auto (default: all)",
    )
    add("--open", action="append", metavar="MODULE", help="open this one at any depth; repeatable")
    add(
        "--color-by",
        metavar="COST",
        help="macs, params, weight_bytes, out_bytes, or a .json file of numbers by node",
    )
    add("--fold", choices=FOLDS, help="how ops are folded into layers (default: exact)")
    add("--reduce", action=switch, help="drop edges that a longer path implies (default: yes)")
    add("--roll", action=switch, help="one node per path instead of per call (default: no)")
    add("--collapse", action=switch, help="show repeated blocks once (default: when long)")


def _add_trace_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("model and input").add_argument

    def add_many(*flags: str, metavar: str = "NAME=VALUE", help: str) -> None:
        add(*flags, action="append", default=[], metavar=metavar, help=f"{help}; repeatable")

    add_many(
        "-i", "--input", metavar="[NAME=]SHAPE[:DTYPE]", help="such as 1,3,224,224 or ids=1x16:long"
    )
    add("--dtype", help="of the inputs that name none (default: worked out from the model)")
    add_many("-a", "--arg", help="for the constructor, or the config of an hf: model")
    add_many("--kwarg", help="for forward")
    add("--method", metavar="NAME", help="the method to run instead of forward")
    add("--mode", choices=("eval", "train", "keep"), default="eval", help="(default: eval)")
    add("--run", choices=RUNS, default="auto", help="(default: auto)")
    add("--layers", choices=LAYER_POLICIES, default="stateful", help="(default: stateful)")
    add_many("--limit", help="raise the limit on ops, growth_bytes, input_bytes or edges")
    add("--trust-pickle", action="store_true", help="load a pickled model, which runs its code")
    add("--trust-remote-code", action="store_true", help="run a hub repository's own model code")
