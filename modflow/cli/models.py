"""Building or loading the model that was typed as MODEL.

MODEL names a library's model (`torchvision:resnet18`), something in the user's code
(`model.py:Net`), a call (`model.py:Net(4)`) or a pickled model (`net.pt`). Every failure becomes a
`ModflowError` that says what to try. This file imports torch, so `main.py` imports it late.
"""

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
from typing import Any, TypeVar

import torch

from modflow.cli.hub import build_from_hub
from modflow.cli.unfilled import run_with_unfilled_weights
from modflow.errors import ModflowError, NeedsWeightsError, import_extra, suggestion
from modflow.tracing.inputs.modalities import pair
from modflow.tracing.inputs.target import modules_in
from modflow.tracing.recording.call_site import innermost
from modflow.undo import without_collections
from modflow.wording import bytes_text

T = TypeVar("T")

_FORMS = "torchvision:NAME, timm:NAME, hf:REPO, package.module:Name, file.py:Name or a saved .json"
_CHECKPOINTS = (".pt", ".pth", ".pkl", ".pickle", ".bin", ".ckpt", ".safetensors", ".tar")
_CLIP_FRAMES = 16  # The usual length of a video clip.
_SOURCES = ("torchvision", "timm", "hf")
# Matches `model.py:GPT(Config(n=2))`, with attributes after the call too.
_TYPED_CALL = re.compile(
    r"(?!hf:)(?P<where>.+?):(?P<call>(?P<name>[^\W\d][\w.]*)\(.*\)[\w.]*)\s*", re.DOTALL
)


def with_model(
    spec: str,
    arguments: dict[str, Any],
    action: Callable[[Any], T],
    *,
    trust_pickle: bool,
    trust_remote_code: bool,
) -> tuple[T, list[str]]:
    """Build or load the model that `spec` names, and return `action(model)` and notes on the model.

    A torchvision or timm model is first built without initialising its weights, and `action` is
    called a second time if that is not enough; see `unfilled.py`. An `hf:` model likewise gets
    random weights if `action` needs values. The user's own code is built only once, as it may have
    side effects. The Python files beside that code can be imported until `action` returns, because
    `forward` may import them.

    Args:
        spec: What was typed as MODEL.
        arguments: The values of `--arg`, for the constructor or the config.
    """
    torch.manual_seed(0)  # Routing depends on the weights, and the answer should not vary.
    source, _, name = spec.partition(":")
    notes: list[str] = []
    with ExitStack() as stack:
        if call := _TYPED_CALL.fullmatch(spec):
            model = _evaluate_call(stack.enter_context(_imported(call["where"])), call, arguments)
        elif source in _LIBRARIES and name:
            # An import leaves little garbage, so collections during it would only cost time.
            build = without_collections(lambda: _LIBRARIES[source](name, arguments))
            return run_with_unfilled_weights(lambda: action(build())), notes
        elif source == "hf" and name:
            model, notes = build_from_hub(name, arguments, trust_remote_code)
            try:
                return action(model), notes
            except NeedsWeightsError as error:
                _check_memory(model, error)
            model, notes = build_from_hub(name, arguments, trust_remote_code, device="cpu")
            notes.append("the answer depends on values, so the model was given random weights")
        elif spec.lower().endswith(_CHECKPOINTS):
            for folder in (Path.cwd(), Path(spec).expanduser().resolve().parent):
                stack.enter_context(_importing_from(folder))
            model = _from_checkpoint(Path(spec).expanduser(), arguments, trust_pickle)
        else:
            where, _, name = spec.rpartition(":")
            # A slash after the last colon means that the colon follows a Windows drive letter.
            if not where or not name or "\\" in name or "/" in name:
                is_path = ".py" in spec or bool(where)
                example = f"{spec.rstrip(':')}:Name" if is_path else f"torchvision:{spec}"
                raise ModflowError(f"'{spec}' names no model; try {example}. MODEL is {_FORMS}.")
            module = stack.enter_context(_imported(where))
            model = _build(_get_attribute(module, name, where), spec, arguments)
        return action(model), notes


def _check_memory(model: torch.nn.Module, cause: ModflowError) -> None:
    """Raise an error if the weights of a model on `meta` would take over half the free memory."""
    needed = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    if (
        2 * needed
        > import_extra("psutil", "hf", "Making random weights").virtual_memory().available
    ):
        raise ModflowError(
            f"The answer depends on values, and random weights of {bytes_text(needed)} do not fit "
            "in memory. Check a smaller model of the same design, as with -a num_hidden_layers=2."
        ) from cause


def _torchvision_builder(name: str, arguments: dict[str, Any]) -> Callable[[], Any]:
    """Import torchvision, and return a function that builds the named model."""
    models = import_extra("torchvision.models", "torchvision", "A torchvision: model")
    if name.lower() not in models.list_models():
        hint = (
            suggestion(name, models.list_models()) or " torchvision.models.list_models() lists all."
        )
        raise ModflowError(f"torchvision has no model {name!r}.{hint}")
    builder = models.get_model_builder(name)
    # Detection and segmentation models download a pretrained backbone by default.
    if "weights_backbone" in inspect.signature(builder).parameters:
        arguments = {"weights_backbone": None, **arguments}

    def build() -> Any:
        model = _build(builder, f"torchvision:{name}", arguments)
        if size := _published_size(models.get_model_weights(name).DEFAULT, model):
            model.example_input_array = torch.zeros(size)  # This is how a model declares an input.
        return model

    return build


def _published_size(weights: Any, model: Any) -> tuple[int, ...] | None:
    """Return the input shape that a torchvision model's weights were evaluated at, if they say.

    A video model gets `_CLIP_FRAMES` frames. The models for detection and optical flow take any
    size, and publish none.
    """
    preset = weights.transforms()
    size = getattr(preset, "crop_size", None) or getattr(preset, "resize_size", None)
    if not size:
        return None
    # A ViT is built for one size, which need not be that of its best weights.
    height, width = pair(getattr(model, "image_size", size))
    is_video = type(model).__module__.startswith("torchvision.models.video")
    return (1, 3, _CLIP_FRAMES, height, width) if is_video else (1, 3, height, width)


def _timm_builder(name: str, arguments: dict[str, Any]) -> Callable[[], Any]:
    """Import timm, and return a function that builds the named model."""
    timm = import_extra("timm", "timm", "A timm: model")
    if not timm.is_model(name):
        hint = suggestion(name, timm.list_models()) or " timm.list_models() lists all."
        raise ModflowError(f"timm has no model {name!r}.{hint}")
    return partial(
        _build, lambda **given: timm.create_model(name, **given), f"timm:{name}", arguments
    )


_LIBRARIES = {"torchvision": _torchvision_builder, "timm": _timm_builder}


def _from_checkpoint(path: Path, arguments: dict[str, Any], trust_pickle: bool) -> Any:
    """Return the pickled model in a file, which may lie in a dict beside other things.

    The file is first read in torch's safe mode, which runs no code. That tells a `state_dict` from
    a model without asking for `--trust-pickle`.
    """
    if not path.is_file():
        raise ModflowError(f"There is no file {path}. Check the path.")
    only_weights_error = ModflowError(
        f"{path} holds only weights (a state_dict), which do not say how layers connect. Pass the "
        "code that builds the model instead, as in file.py:Name; the graph needs no weights."
    )
    if path.suffix.lower() == ".safetensors":
        raise only_weights_error
    try:
        loaded = torch.load(path, map_location="meta", weights_only=True)
    except Exception as error:
        if not trust_pickle:
            raise ModflowError(
                f"{path} holds more than plain weights, and loading a pickled model runs code from "
                "it. If you trust the file, add --trust-pickle."
            ) from error
        loaded = None
    if not isinstance(loaded, Mapping | torch.Tensor):
        loaded = _run_users_code(lambda: _unpickle(path, trust_pickle), f"Loading {path}")
    if isinstance(loaded, Mapping):
        loaded = next((item for item in loaded.values() if isinstance(item, torch.nn.Module)), None)
    if not isinstance(loaded, torch.nn.Module):
        raise only_weights_error
    return _build(loaded, str(path), arguments)


def _unpickle(path: Path, trusted: bool) -> Any:
    """Return the object in a file that `torch.save` or, if it is trusted, `pickle` wrote."""
    try:
        return torch.load(path, map_location="cpu", weights_only=not trusted)
    except RuntimeError as error:
        if not trusted or "magic number" not in str(error):
            raise
    return pickle.loads(path.read_bytes())  # Plain pickle wrote it, and not torch.save.


@contextmanager
def _imported(where: str) -> Iterator[ModuleType]:
    """Import a module by its dotted name or its `.py` path, and yield it.

    The files beside it, or for a dotted name those in the working directory, can be imported until
    the block ends.
    """
    if not where.lower().endswith(".py"):
        with _importing_from(Path.cwd()):
            hint = suggestion(where, _SOURCES) or f" MODEL is {_FORMS}."
            yield _run_users_code(
                lambda: importlib.import_module(where), f"Importing {where}", hint
            )
        return
    path = Path(where).expanduser().resolve()
    if not path.is_file():
        others = [str(Path(where).with_name(other.name)) for other in path.parent.glob("*.py")]
        raise ModflowError(
            f"There is no file {where}.{suggestion(where, others) or ' Check the path.'}"
        )
    top = path.parent
    while (top / "__init__.py").is_file():  # In a package, relative imports must work.
        top = top.parent
    with _importing_from(top), _importing_from(path.parent):
        yield _run_users_code(lambda: _run_file(path, top), f"Running {where}")


def _run_file(path: Path, top: Path) -> ModuleType:
    """Run a Python file as a module. `top` is the folder above its outermost package, if any."""
    name = ".".join(path.relative_to(top).with_suffix("").parts)
    if top != path.parent:
        return importlib.import_module(name)
    # A file such as `__main__.py` or `torch.py` must not replace the module of that name.
    if name in sys.modules or "." in name:
        name = "_modflow_model"
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Put a folder on `sys.path` for the block, and then forget the modules imported from it.

    `diff` may load two models from two folders that each have a `layers.py`. The second model must
    not get the first one's module from `sys.modules`.
    """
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


def _get_attribute(module: Any, name: str, where: str) -> Any:
    """Return the attribute at a dotted `name`. `where` names its owner in the error message."""
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            known = [key for key in dir(found) if not key.startswith("_")]
            models = [key for key in known if _is_model(getattr(found, key, None))]
            hint = suggestion(part, known) or (f" It has {', '.join(models)}." if models else "")
            raise ModflowError(f"{where} has no {name!r}.{hint}")
        found = getattr(found, part)
    return found


def _evaluate_call(module: ModuleType, call: re.Match[str], arguments: dict[str, Any]) -> Any:
    """Evaluate a call such as `GPT(Config(n=2))` in a module's namespace, and return its value."""
    if arguments:
        raise ModflowError(f"{call['call']} is a call, so its arguments go there, not in --arg.")
    tree = _run_users_code(lambda: ast.parse(call["call"], mode="eval"), f"Reading {call['call']}")
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    # `vars(module)` would not do: libraries such as transformers import a class on first access.
    known = {name: getattr(module, name) for name in names if hasattr(module, name)}
    if not hasattr(builtins, first := call["name"].partition(".")[0]):
        _get_attribute(module, first, call["where"])
    code = compile(tree, "<model>", "eval")
    return _run_users_code(lambda: eval(code, known), f"Building {call['call']}")


def method_of(model: Any, name: str | None) -> Any:
    """Return the bound method that `--method` names, or the model itself if `name` is None."""
    if name is None:
        return model
    if not callable(method := _get_attribute(model, name, type(model).__name__)):
        raise ModflowError(
            f"{type(model).__name__}.{name} is not a method. Name one with --method."
        )
    return method


def _is_model(value: Any) -> bool:
    return issubclass(value if isinstance(value, type) else type(value), torch.nn.Module)


def _build(found: Any, spec: str, arguments: dict[str, Any]) -> Any:
    """Call a class or a factory with `arguments`, or return an already built model as it is.

    A callable object that holds modules, such as a pipeline, counts as already built.
    """
    is_factory = (
        inspect.isroutine(found) or isinstance(found, type | partial) or not modules_in(found)
    )
    if isinstance(found, torch.nn.Module) or not callable(found) or not is_factory:
        if arguments:
            raise ModflowError(f"{spec} is already built, so it takes no --arg.")
        return found
    return _run_users_code(
        lambda: found(**arguments), f"Building {spec}", _advice_on_arguments(found, spec, arguments)
    )


def _advice_on_arguments(factory: Any, spec: str, arguments: dict[str, Any]) -> str:
    """Return a sentence for the error message if `arguments` do not suit the factory."""
    calls = [f"{k}={v}" for k, v in arguments.items() if isinstance(v, str) and v.endswith(")")]
    if calls:
        return (
            f" --arg takes literals, so the call was passed as text. "
            f'Write the call: "{spec}({calls[0]})".'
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


def _run_users_code(action: Callable[[], Any], doing: str, hint: str = "") -> Any:
    """Return `action()`, and turn any failure into a `ModflowError` that names the failing line.

    Args:
        doing: The start of the message, such as "Building model.py:Net".
        hint: A sentence to add to the message.
    """
    try:
        return action()
    except (Exception, SystemExit) as error:
        place = innermost(traceback.walk_tb(error.__traceback__))
        where = f"\n  at {place}" if place and not place.startswith("<") else ""
        raise ModflowError(
            f"{doing} failed: {type(error).__name__}: {error}.{hint}{where}"
        ) from error
