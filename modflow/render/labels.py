"""The titles, lists of ops and colours that the text, the pictures and the page all share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import networkx as nx

from modflow.wording import bytes_text, macs_text, plural

# The attributes that the merged graph of a diff has. A user's own cannot have such names by chance.
CHANGE = "modflow:change"  # of a node or an edge: "added", "removed", "changed" or "same"
CHANGE_TEXT = "modflow:change_text"  # of a node: what differs, as some phrases
IS_CLOSED = "modflow:is_closed"  # of a node: whether it stands for a module
TITLE, MODULE_TYPES = "modflow:title", "modflow:module_types"  # of the graph
SIGNS = {"added": "+", "removed": "-", "changed": "~"}


@dataclass(frozen=True)
class Family:
    """A kind of node that has its own colour, such as convolutions or norms."""

    name: str
    class_words: tuple[str, ...]  # Parts of class names that put a layer into the family.
    color: str  # For borders. Most are from Okabe and Ito's palette for colour-blind readers.
    tint: str  # A pale version, for fills.
    terminal: str  # A style as `rich` names it.
    meaning: str  # The text in the key.


MODULE = Family("module", (), "#6A5FB0", "#ECEAF7", "cyan", "closed module")
FAMILIES = (
    MODULE,
    Family("norm", ("Norm",), "#009E73", "#D9F1EA", "green", "norm"),
    Family(
        "attention",
        ("Attention", "RNN", "LSTM", "GRU"),
        "#D55E00",
        "#F9DCC6",
        "red",
        "attention or recurrent",
    ),
    Family("embedding", ("Embed",), "#CC79A7", "#F5E0EC", "magenta", "embedding"),
    Family(
        "conv",
        ("Conv1d", "Conv2d", "Conv3d", "ConvNd"),
        "#0072B2",
        "#CFE4F3",
        "blue",
        "convolution",
    ),
    Family("linear", ("Linear", "Bilinear"), "#E69F00", "#FCEFC7", "yellow", "linear"),
    Family("layer", (), "#56B4E9", "#EEF8FD", "cyan", "other layer"),
    Family("parameter", (), "#A69B00", "#FCFAD9", "bright_yellow", "parameter"),
    Family("op", (), "#8A8A8A", "#FFFFFF", "bright_black", "op"),
    Family("end", (), "#444444", "#E8E8E8", "bold", "input or output"),
    Family("added", (), "#007A57", "#CDEFE3", "green", "+ added"),
    Family("removed", (), "#C23B00", "#FBDDD0", "red", "- removed"),
    Family("changed", (), "#A66F00", "#FCEFC7", "yellow", "~ changed"),
    Family("same", (), "#9AA0A8", "#F4F5F7", "none", "unchanged"),
)
_BY_NAME = {family.name: family for family in FAMILIES}


def family(attributes: Mapping[str, Any]) -> Family:
    """Return the family for a node's attributes. For a layer, the names of its classes decide."""
    kind = attributes.get(CHANGE) or attributes.get("kind", "layer")
    if kind != "layer":
        return _BY_NAME.get(kind, _BY_NAME["end"])
    classes = " ".join([str(attributes.get("type", "")), *attributes.get("bases", ())])
    matching = (each for each in FAMILIES if any(word in classes for word in each.class_words))
    return next(matching, _BY_NAME["layer"])


def relative(name: str, within: str) -> str:
    """Return a name without the leading path `within`, if it starts with that path."""
    return name.removeprefix(within + ".") if within else name


def ops_text(ops: Sequence[str]) -> str:
    """Return a list of ops as text, such as `add, relu×2`."""
    return ", ".join(_counted(ops))


def _counted(ops: Sequence[str]) -> list[str]:
    """Return each run of one op with its count. In a long list, each op is named only once."""
    runs = [(name, len(list(run))) for name, run in groupby(ops)]
    if len(runs) > 8:
        runs = list(Counter(ops).items())
    texts = []
    for name, count in runs:
        op, arrow, sources = name.partition(" ← ")
        texts.append(name if count == 1 else f"{op}×{count}{arrow}{sources}")
    return texts


def brief_ops_texts(ops: Sequence[str], rearranging: Container[str]) -> list[str]:
    """Return ever shorter texts for a list of ops, of which a caller takes the first that fits.

    The ops that only rearrange values are dropped first, and a list of more than three ops never
    shows them. Then ops are dropped from the end, and "…" marks that. No op is cut in the middle,
    and one that names a skip with `←` always stays.
    """
    major = [name for name in ops if name not in rearranging]
    texts = [ops_text(major if major and len(ops) > 3 else ops), ops_text(major)]
    names = _counted(major)
    for at in reversed(range(len(names))):
        if "←" not in names[at]:
            del names[at]
            texts.append(", ".join([*names, "…"]))
    return texts


def notes(graph: nx.DiGraph[str]) -> list[str]:
    """Return the notes to show with a graph: its own, and how to get shapes if it has none."""
    hint = (
        "for shapes and costs, trace with an input, such as input_size=(1, 3, 224, 224) or in the "
        "shell -i 1,3,224,224"
    )
    return [*graph.graph.get("notes", ()), *[hint] * (graph.graph.get("run") == "symbolic")]


def title(graph: nx.DiGraph[str]) -> str:
    """Return the line that heads every output: the model's name, its size and its costs."""
    facts = graph.graph
    if TITLE in facts:
        return str(facts[TITLE])
    layers = sum(node.get("kind") == "layer" for node in graph.nodes.values())
    parts = [plural(layers, "layer"), plural(graph.number_of_edges(), "edge")]
    if "params" in facts:
        parts.append(plural(facts["params"], "parameter"))
        if facts.get("trainable", facts["params"]) != facts["params"]:
            parts[-1] += f" ({facts['trainable']:,} trainable)"
    if facts.get("weight_bytes"):
        parts.append(bytes_text(facts["weight_bytes"]))
    if facts.get("macs") or facts.get("unknown_costs"):
        parts.append(macs_text(facts["macs"]) or "0 MACs")
        if unknown := facts.get("unknown_costs"):
            parts[-1] += f" without those of {', '.join(unknown)}"
    if facts.get("run") == "symbolic":
        parts.append("no shapes (symbolic)")
    return f"{graph.name or 'graph'}: {', '.join(parts)}"
