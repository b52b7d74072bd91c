"""Parsing the values of flags, such as shapes and NAME=VALUE pairs, without importing torch."""

from __future__ import annotations

import ast
import json
import re
from pathlib import Path
from typing import Any

from modflow.errors import ModflowError

_INPUT = re.compile(r"(?:(?P<name>[^\W\d]\w*)=)?(?P<shape>[^:]*)(?::(?P<dtype>[\w.]+))?")
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def parse_shape(text: str) -> tuple[int, ...]:
    """Return the shape in text such as `1,3,8`, `1x3x8` or `(1, 3, 8)`."""
    inner = text.strip()
    if wrapped := re.fullmatch(r"(?:torch\.Size)?\(\[(.*)\]\)|\((.*)\)|\[(.*)\]", inner):
        inner = "".join(filter(None, wrapped.groups())).strip()
        if not inner:
            return ()
    sizes = re.split(r"\s*[,xX×*]\s*|\s+", inner.removesuffix(",").strip())
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise ModflowError(
            f"{text!r} is not a shape. Write positive whole numbers with the batch dimension "
            "first, as in -i 1,3,224,224 or -i input_ids=1x128:long."
        )
    return tuple(map(int, sizes))


def parse_inputs(texts: list[str], dtype: str | None) -> tuple[Any, Any]:
    """Return `input_size` and `dtypes` for `layer_graph`, from the `-i [NAME=]SHAPE[:DTYPE]` flags.

    `dtype` is the value of `--dtype`, which applies to each input that has no dtype of its own.
    """
    if not texts:
        return None, dtype
    names, shapes, dtypes = [], [], []
    for text in texts:
        match = _INPUT.fullmatch(text.strip())
        shapes.append(parse_shape(match["shape"] if match else text))
        names.append(match and match["name"])
        dtypes.append((match and match["dtype"]) or dtype)
    if not any(names):
        return shapes, dtypes
    if not all(names) or len(set(names)) < len(names):
        raise ModflowError(
            "Give every -i a name of its own, as in -i x=1,8 -i y=1,4, or give none."
        )
    return dict(zip(names, shapes, strict=True)), dtypes


def parse_color_by(text: str | None) -> Any:
    """Return the value for `color_by=`: the contents of a `.json` file, or else the text itself."""
    if text is None or not text.lower().endswith(".json"):
        return text
    try:
        return json.loads(Path(text).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ModflowError(f"Cannot read {text}: {error}. It must hold numbers by node.") from error


def parse_settings(texts: list[str], flag: str) -> dict[str, Any]:
    """Return a dict of NAME=VALUE pairs. `flag` names their flag in the error message.

    A value is read as a Python literal, or as `true`, `false`, `none` or `null` in any case. Any
    other value stays text.
    """
    settings = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals or not name.strip().isidentifier():
            raise ModflowError(f"{flag} takes NAME=VALUE, not {text!r}.")
        try:
            settings[name.strip()] = ast.literal_eval(value.strip())
        except (ValueError, SyntaxError):
            settings[name.strip()] = _WORDS.get(value.lower(), value)
    return settings
