"""From what is typed as MODEL to a module."""

from __future__ import annotations

import ast
import builtins
import importlib
import importlib.util
import inspect
import os
import pickle
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from modflow.cli.hub import build_from_hub
from modflow.errors import ModflowError, import_extra, suggestion
from modflow.tracing.inputs.target import modules_in
from modflow.tracing.recording.call_site import innermost

_FORMS = "torchvision:NAME, timm:NAME, hf:REPO, package.module:Name, file.py:Name or a saved .json"
_CHECKPOINTS = (".pt", ".pth", ".pkl", ".pickle", ".bin", ".ckpt", ".safetensors", ".tar")
_SOURCES = ("torchvision", "timm", "hf")
_CALL = re.compile(
    r"(?!hf:)(?P<where>.+?):(?P<call>(?P<name>[^\W\d][\w.]*)\(.*\)[\w.]*)\s*", re.DOTALL
)


@contextmanager
def opened(
    spec: str, arguments: dict[str, Any], *, trust_pickle: bool, trust_remote_code: bool
) -> Iterator[Any]:
    """The model. Its neighbours can be imported until the block ends, as `forward` may do so."""
    torch.manual_seed(0)  # routing depends on the weights, and the output should not vary
    source, _, name = spec.partition(":")
    with ExitStack() as stack:
        if call := _CALL.fullmatch(spec):
            yield _called(stack.enter_context(_imported(call["where"])), call, arguments)
        elif source == "torchvision" and name:
            yield _from_torchvision(name, arguments)
        elif source == "timm" and name:
            yield _from_timm(name, arguments)
        elif source == "hf" and name:
            yield build_from_hub(name, arguments, trust_remote_code)
        elif spec.lower().endswith(_CHECKPOINTS):
            for folder in (Path.cwd(), Path(spec).expanduser().resolve().parent):
                stack.enter_context(_importing_from(folder))
            yield _from_checkpoint(Path(spec).expanduser(), arguments, trust_pickle)
        else:
            where, _, name = spec.rpartition(":")
            if not where or not name or "\\" in name or "/" in name:  # as after a drive's letter
                is_path = ".py" in spec or bool(where)
                example = f"{spec.rstrip(':')}:Name" if is_path else f"torchvision:{spec}"
                raise ModflowError(f"'{spec}' names no model; try {example}. MODEL is {_FORMS}.")
            module = stack.enter_context(_imported(where))
            yield _build(_attribute(module, name, where), spec, arguments)


def _from_torchvision(name: str, arguments: dict[str, Any]) -> Any:
    models = import_extra("torchvision.models", "torchvision", "A torchvision: model")
    if name.lower() not in models.list_models():
        hint = (
            suggestion(name, models.list_models()) or " torchvision.models.list_models() lists all."
        )
        raise ModflowError(f"torchvision has no model {name!r}.{hint}")
    builder = models.get_model_builder(name)
    if "weights_backbone" in inspect.signature(builder).parameters:  # it would be downloaded
        arguments = {"weights_backbone": None, **arguments}
    return _build(builder, f"torchvision:{name}", arguments)


def _from_timm(name: str, arguments: dict[str, Any]) -> Any:
    timm = import_extra("timm", "timm", "A timm: model")
    if not timm.is_model(name):
        hint = suggestion(name, timm.list_models()) or " timm.list_models() lists all."
        raise ModflowError(f"timm has no model {name!r}.{hint}")
    return _build(lambda **given: timm.create_model(name, **given), f"timm:{name}", arguments)


def _from_checkpoint(path: Path, arguments: dict[str, Any], trust_pickle: bool) -> Any:
    if not path.is_file():
        raise ModflowError(f"There is no file {path}. Check the path.")
    only_weights = ModflowError(
        f"{path} holds only weights (a state_dict), which do not say how layers connect. Pass the "
        "code that builds the model instead, as in file.py:Name; the graph needs no weights."
    )
    if path.suffix.lower() == ".safetensors":
        raise only_weights
    try:
        loaded = torch.load(path, map_location="meta", weights_only=True)
    except Exception as refusal:
        if not trust_pickle:
            raise ModflowError(
                f"{path} is not plain weights, and loading a pickled model runs code from it. "
                "If you trust the file, add --trust-pickle."
            ) from refusal
        loaded = None
    if not isinstance(loaded, Mapping | torch.Tensor):
        loaded = _guarded(lambda: _unpickle(path, trust_pickle), f"Loading {path}")
    if isinstance(loaded, Mapping):
        loaded = next((item for item in loaded.values() if isinstance(item, torch.nn.Module)), None)
    if not isinstance(loaded, torch.nn.Module):
        raise only_weights
    return _build(loaded, str(path), arguments)


def _unpickle(path: Path, trusted: bool) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=not trusted)
    except RuntimeError as error:
        if not trusted or "magic number" not in str(error):
            raise
    return pickle.loads(path.read_bytes())  # written by pickle itself, not by torch.save


@contextmanager
def _imported(where: str) -> Iterator[ModuleType]:
    if not where.lower().endswith(".py"):
        with _importing_from(Path.cwd()):
            hint = suggestion(where, _SOURCES) or f" MODEL is {_FORMS}."
            yield _guarded(lambda: importlib.import_module(where), f"Importing {where}", hint)
        return
    path = Path(where).expanduser().resolve()
    if not path.is_file():
        others = [str(Path(where).with_name(other.name)) for other in path.parent.glob("*.py")]
        raise ModflowError(
            f"There is no file {where}.{suggestion(where, others) or ' Check the path.'}"
        )
    top = path.parent
    while (top / "__init__.py").is_file():  # inside a package, relative imports must work
        top = top.parent
    with _importing_from(top), _importing_from(path.parent):
        yield _guarded(lambda: _run_file(path, top), f"Running {where}")


def _run_file(path: Path, top: Path) -> ModuleType:
    name = ".".join(path.relative_to(top).with_suffix("").parts)
    if top != path.parent:
        return importlib.import_module(name)
    if name in sys.modules or "." in name:  # such as __main__.py, or a file named like a library
        name = "_modflow_model"
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Forgets the folder's modules afterwards: `diff` may meet a second `layers.py`."""
    before = set(sys.modules)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for name in set(sys.modules) - before:
            own = os.path.join(folder, name.partition(".")[0])
            if os.path.isdir(own) or os.path.isfile(own + ".py"):
                del sys.modules[name]


def _attribute(module: Any, name: str, where: str) -> Any:
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            known = [key for key in dir(found) if not key.startswith("_")]
            models = [key for key in known if _is_model(getattr(found, key, None))]
            hint = suggestion(part, known) or (f" It has {', '.join(models)}." if models else "")
            raise ModflowError(f"{where} has no {name!r}.{hint}")
        found = getattr(found, part)
    return found


def _called(module: ModuleType, call: re.Match[str], arguments: dict[str, Any]) -> Any:
    """The value of a call that was typed as the model's name, in that module's namespace."""
    if arguments:
        raise ModflowError(f"{call['call']} is a call, so its arguments go there, not in --arg.")
    tree = _guarded(lambda: ast.parse(call["call"], mode="eval"), f"Reading {call['call']}")
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    # By `getattr`, since large libraries import their classes only then.
    known = {name: getattr(module, name) for name in names if hasattr(module, name)}
    if not hasattr(builtins, first := call["name"].partition(".")[0]):
        _attribute(module, first, call["where"])
    code = compile(tree, "<model>", "eval")
    return _guarded(lambda: eval(code, known), f"Building {call['call']}")


def method_of(model: Any, name: str | None) -> Any:
    if name is None:
        return model
    if not callable(method := _attribute(model, name, type(model).__name__)):
        raise ModflowError(f"{type(model).__name__}.{name} is no method. Name one with --method.")
    return method


def _is_model(value: Any) -> bool:
    return issubclass(value if isinstance(value, type) else type(value), torch.nn.Module)


def _build(found: Any, spec: str, arguments: dict[str, Any]) -> Any:
    is_factory = (
        inspect.isroutine(found) or isinstance(found, type | partial) or not modules_in(found)
    )
    if isinstance(found, torch.nn.Module) or not callable(found) or not is_factory:
        if arguments:
            raise ModflowError(f"{spec} is already built, so it takes no --arg.")
        return found
    return _guarded(lambda: found(**arguments), f"Building {spec}", _advice(found, spec, arguments))


def _advice(factory: Any, spec: str, arguments: dict[str, Any]) -> str:
    """What to try if building a model fails."""
    calls = [f"{k}={v}" for k, v in arguments.items() if isinstance(v, str) and v.endswith(")")]
    if calls:
        return (
            f' --arg takes literals, and passed that as text. Write the call: "{spec}({calls[0]})".'
        )
    try:
        signature = inspect.signature(factory)
    except (TypeError, ValueError):
        return ""
    try:
        signature.bind(**arguments)
    except TypeError:
        names = ", ".join(signature.parameters)
        if arguments:
            return f" It takes {names}."
        return f' Give its arguments as --arg NAME=VALUE, or write the call: "{spec}({names})".'
    return ""


def _guarded(action: Callable[[], Any], doing: str, hint: str = "") -> Any:
    """Run the user's code, and report its failure without a traceback."""
    try:
        return action()
    except (Exception, SystemExit) as error:
        place = innermost(traceback.walk_tb(error.__traceback__))
        where = f"\n  at {place}" if place and not place.startswith("<") else ""
        raise ModflowError(
            f"{doing} failed: {type(error).__name__}: {error}.{hint}{where}"
        ) from error
