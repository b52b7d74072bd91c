"""The command's subcommands, flags and help texts. `main.py` acts on the parsed arguments."""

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

# For each subcommand: its summary, its positional arguments after MODEL, and an example.
COMMANDS: dict[str, tuple[str, tuple[str, ...], str]] = {
    "show": ("print or save the graph", (), f"{_RESNET} -o resnet.html"),
    "producers": (
        "list the nodes that feed a node directly",
        ("node",),
        f"{_RESNET} layer1.1.conv1",
    ),
    "consumers": ("list the nodes that a node feeds directly", ("node",), f"{_RESNET} bn1"),
    "upstream": ("list all nodes that reach a node or module", ("node",), f"{_RESNET} layer2"),
    "downstream": ("list all nodes that a node or module reaches", ("node",), f"{_RESNET} layer4"),
    "between": ("list the nodes on the paths from A to B", ("a", "b"), f"{_RESNET} layer1 layer3"),
    "find": ("list nodes by glob or class name", ("pattern",), f"{_RESNET} '*.downsample.*'"),
    "chains": (
        "list sequences of layers that are safe to fuse",
        ("classes",),
        f"{_RESNET} Conv2d BatchNorm2d",
    ),
    "fanouts": (
        "list the SOURCE layers whose channels go only to TARGET layers",
        ("source", "target"),
        "hf:openai-community/gpt2 LayerNorm Conv1D",
    ),
    "parameters": (
        "list the parameters of nodes or modules",
        ("nodes",),
        f"{_RESNET} --upstream layer3",
    ),
    "unused": (
        "list layers that do nothing, or parameters without a gradient",
        (),
        "torchvision:googlenet -i 1,3,224,224",
    ),
    "cuts": (
        "list the places where the model can be split at one activation",
        (),
        "hf:openai-community/gpt2",
    ),
    "stages": ("find the most even split into N stages", ("n",), "hf:openai-community/gpt2 4"),
    "channels": ("list the groups of channels that can be pruned", (), _RESNET),
    "mixing": (
        "list the places where samples or time steps mix, and exit with 1 if there are any",
        (),
        "hf:openai-community/gpt2 --dim 1 --causal",
    ),
    "fields": ("list the receptive field and the stride of each module", (), _RESNET),
    "diff": (
        "compare two models, and exit with 1 if they differ",
        ("other",),
        "net.json model.py:Net -i 1,8",
    ),
    "match": (
        "pair the layers of two implementations of one model",
        ("other",),
        "torchvision:vit_b_16 timm:vit_base_patch16_224 -i 1,3,224,224",
    ),
}


class _Parser(argparse.ArgumentParser):
    """A parser that raises a `ModflowError` instead of exiting, and suggests the nearest choice."""

    def error(self, message: str) -> NoReturn:
        wrong = re.search(r"invalid choice: '(.*?)' \(choose from (.*)\)", message)
        hint = suggestion(wrong[1], re.findall(r"[\w-]+", wrong[2])) if wrong else ""
        raise ModflowError(f"{message}.{hint} See `{self.prog} --help`.")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser for `modflow`, with one subparser for each entry of `COMMANDS`."""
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
            allow_abbrev=False,  # Otherwise a new flag could break someone's abbreviation.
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
    """Add the flags that only the subcommand `name` has."""
    add = command.add_argument
    if name in ("producers", "consumers"):
        add(
            "--of",
            action="append",
            metavar="PATTERN",
            help="list the nearest nodes that match a glob or class name, looking through all "
            "other layers; repeatable",
        )
    elif name == "parameters":
        add("--upstream", action="store_true", help="use the nodes that reach NODES instead")
        add("--downstream", action="store_true", help="use the nodes that NODES reach instead")
    elif name == "unused":
        add("--grad", action="store_true", help="list the parameters that get no gradient")
        add(
            "--loss",
            action="append",
            metavar="OUTPUT",
            help="with --grad, an output that the loss uses; repeatable (default: all)",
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
    elif name in ("mixing", "fields"):
        if name == "mixing":
            add(
                "--dim", type=int, default=0, metavar="N", help="the input's dimension (default: 0)"
            )
            add(
                "--causal",
                action="store_true",
                help="only where a later position reaches an earlier one",
            )
        add(
            "--follow",
            metavar="NAME",
            help="the argument of forward to follow (default: the first, or all batched ones)",
        )
    elif name == "diff":
        add(
            "--ignore",
            action="append",
            default=[],
            choices=IGNORABLE,
            help="what may differ; repeatable",
        )
        add("--renames", action="store_true", help="pair layers that differ only in name")
        add(
            "-o",
            "--output",
            action="append",
            default=[],
            metavar="FILE",
            help="also draw the difference as .html, .svg, .png or .pdf; repeatable",
        )
    elif name == "match":
        add(
            "--given",
            action="append",
            default=[],
            nargs=2,
            metavar=("A", "B"),
            help="a node of MODEL and its partner in OTHER, to decide a choice; repeatable",
        )


def depth(text: str) -> int | str:
    """Parse the value of `--depth`. argparse shows this function's name in its error message."""
    return text if text == "auto" else int(text)


def _add_view_options(command: argparse.ArgumentParser) -> None:
    """Add the flags of `show`, which choose the view and where it is saved."""
    add, switch = command.add_argument_group("view").add_argument, argparse.BooleanOptionalAction
    add(
        "-o",
        "--output",
        action="append",
        default=[],
        metavar="FILE",
        help="save as .svg, .png, .pdf, .html, .txt, .csv, .json, .graphml, .dot or .mmd; "
        "repeatable",
    )
    add("--style", choices=STYLES, default="flow", help="the text style (default: flow)")
    add(
        "--depth",
        type=depth,
        metavar="N",
        help="levels of module calls to open, or auto (default: all)",
    )
    add(
        "--open",
        action="append",
        metavar="MODULE",
        help="open this module at any depth; repeatable",
    )
    add(
        "--color-by",
        metavar="COST",
        help="macs, params, weight_bytes, out_bytes, or a .json file of numbers by node",
    )
    add("--fold", choices=FOLDS, help="how ops are folded into layers (default: exact)")
    add("--reduce", action=switch, help="drop edges that a longer path implies (default: yes)")
    add("--roll", action=switch, help="one node per path instead of per call (default: no)")
    add("--collapse", action=switch, help="show repeated blocks once (default: when long)")
    add("--skips", action=switch, default=True, help="show skip connections (default: yes)")


def _add_trace_options(command: argparse.ArgumentParser) -> None:
    """Add the flags that every subcommand has, for building and tracing the model."""
    add = command.add_argument_group("model and input").add_argument

    def add_many(*flags: str, metavar: str = "NAME=VALUE", help: str) -> None:
        add(*flags, action="append", default=[], metavar=metavar, help=f"{help}; repeatable")

    add_many(
        "-i", "--input", metavar="[NAME=]SHAPE[:DTYPE]", help="such as 1,3,224,224 or ids=1x16:long"
    )
    add("--dtype", help="for inputs without a :DTYPE (default: worked out from the model)")
    add_many("-a", "--arg", help="an argument for the constructor, or a setting of an hf: config")
    add_many("--kwarg", help="a keyword argument for forward")
    add("--method", metavar="NAME", help="the method to run instead of forward")
    add(
        "--mode",
        choices=("eval", "train", "keep"),
        default="eval",
        help="the mode to trace in; keep leaves each module as it is (default: eval)",
    )
    add(
        "--run",
        choices=RUNS,
        default="auto",
        help="compute values, follow shapes only, or trace without an input (default: auto)",
    )
    add(
        "--layers",
        choices=LAYER_POLICIES,
        default="stateful",
        help="which modules become nodes (default: stateful)",
    )
    add_many("--limit", help="raise the limit on ops, growth_bytes, input_bytes or edges")
    add("--trust-pickle", action="store_true", help="load a pickled model, which runs its code")
    add("--trust-remote-code", action="store_true", help="run a hub repository's own model code")
