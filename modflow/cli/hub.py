"""Building an `hf:` model from its `config.json` alone, on the `meta` device.

No weights are downloaded, so a model of any size can be traced. Much of this file explains
failures: a repository may be gated, missing, or hold something other than a transformers model.
"""

from __future__ import annotations

import json
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from modflow.cli import hub_config
from modflow.errors import ModflowError, import_extra, suggestion
from modflow.undo import UndoLog, undoing
from modflow.wording import printable

# A head is the ending of an `AutoModel` class's name. These are tried, in this order, for a
# repository with its own code whose `architectures` do not settle the class.
_DEFAULT_HEADS = ("ForCausalLM", "ForImageTextToText", "ForSeq2SeqLM", "")
# The heads that may match an architecture whose name does not end like an `AutoModel` class.
_HEADS_BY_ENDING = {
    "LMHeadModel": ("ForCausalLM",),
    "ForConditionalGeneration": ("ForImageTextToText", "ForSeq2SeqLM", "ForSpeechSeq2Seq"),
}


@dataclass(frozen=True)
class _Source:
    """Where a config lies: in a local folder, or at `owner/name/subfolder@revision` on the hub.

    Attributes:
        name: The text after `hf:`, for messages.
        root: The folder, or the repository's `owner/name`.
        options: The `subfolder` and `revision`, if given, as keywords for the hub's functions.
    """

    name: str
    root: str
    options: dict[str, str]

    @classmethod
    def parse(cls, name: str) -> _Source:
        local = Path(name).expanduser()
        local = local.parent if local.name == "config.json" else local
        if local.is_dir():
            return cls(name, str(local), {})
        path, _, revision = name.partition("@")
        parts = [path] if path.startswith((".", "/", "~")) else path.rstrip("/").split("/")
        options = {"subfolder": "/".join(parts[2:]), "revision": revision}
        return cls(name, "/".join(parts[:2]), {key: item for key, item in options.items() if item})

    def read(self, filename: str) -> dict[str, Any]:
        """Return the contents of one of the source's JSON files, downloading it if necessary."""
        is_local = Path(self.root).is_dir()
        return _read_json(Path(self.root) / filename if is_local else _download(self, filename))

    def find(self, filename: str) -> dict[str, Any] | None:
        """Return what `read` returns, or None if the file cannot be read."""
        try:
            return self.read(filename)
        except ModflowError:
            return None


def build_from_hub(
    name: str, overrides: dict[str, Any], trust_remote_code: bool, device: str = "meta"
) -> tuple[Any, list[str]]:
    """Return the model for `hf:NAME`, and notes on how it differs from the checkpoint.

    `overrides` replace settings of its config. On a device other than `meta` its weights are
    random.
    """
    transformers = import_extra("transformers", "hf", "An hf: model")
    source = _Source.parse(name)
    declared = _config_of(source)
    own_code = declared.get("auto_map") or {}
    is_built_in = declared.get("model_type") in transformers.CONFIG_MAPPING
    if own_code and not is_built_in and not trust_remote_code:
        raise ModflowError(
            f"{name} brings its own model code, which would run on this machine. "
            "If you trust it, add --trust-remote-code."
        )
    trust = {"trust_remote_code": trust_remote_code}
    # Versions of transformers differ in whether they take these two as overrides.
    overrides = dict(overrides)
    dtype = overrides.pop("dtype", overrides.pop("torch_dtype", None))

    def build(config: Any, log: UndoLog) -> Any:
        log.add(partial(torch.set_default_dtype, torch.get_default_dtype()))
        torch.set_default_dtype(config.dtype)
        with torch.device(device):
            if trust_remote_code and (
                auto := _auto_class_for_own_code(own_code, config.architectures or ())
            ):
                revision = {"code_revision": source.options.get("revision")}
                return getattr(transformers, auto).from_config(config, **trust, **revision)
            return _library_model(transformers, config, name)

    try:
        config, unknown = transformers.AutoConfig.from_pretrained(
            source.root, return_unused_kwargs=True, **source.options, **trust, **overrides
        )
        if wrong := sorted(unknown.keys() & overrides.keys()):
            hint = suggestion(wrong[0], config.to_dict())
            raise ModflowError(f"The config of {name} has no setting {wrong[0]!r}.{hint}")
        # Trigger this lazy import now: on older torch it fails under `torch.device("meta")`.
        transformers.PreTrainedModel  # noqa: B018
        notes = hub_config.adapt(config, dtype)
        return undoing(partial(build, config)), notes
    except ModflowError:
        raise
    except Exception as error:
        raise ModflowError(
            f"transformers {transformers.__version__} cannot build {name}: {error}"
        ) from error


def _config_of(source: _Source) -> dict[str, Any]:
    """Return the contents of `config.json`, or raise an error that says what to pass instead."""
    name = source.name
    try:
        declared = source.read("config.json")
    except ModflowError as error:
        if Path(source.root).is_dir() or _http_status(error.__cause__) == 404:
            _reject_adapter_or_pipeline(source)
        raise
    if "_diffusers_version" in declared and "model_type" not in declared:
        cls = declared.get("_class_name", "AutoModel")
        raise ModflowError(
            f"{name} is a diffusers model, which hf: does not build. Pass the call that does: "
            f'"diffusers:{cls}.from_config({cls}.load_config({source.root!r}'
            f'{"".join(f", {key}={item!r}" for key, item in source.options.items())}))", '
            "with an -i for each input."
        )
    return declared


def _reject_adapter_or_pipeline(source: _Source) -> None:
    """Raise a specific error if a source without a config is an adapter or a diffusers pipeline."""
    if (adapter := source.find("adapter_config.json")) is not None:
        raise ModflowError(
            f"{source.name} is an adapter, and holds no model. Pass its base model, "
            f"hf:{adapter.get('base_model_name_or_path') or 'OWNER/NAME'}, or a file.py:Name that "
            "applies it with peft."
        ) from None
    if (pipeline := source.find("model_index.json")) is not None:
        kinds = {
            key: item for key, item in pipeline.items() if isinstance(item, list) and all(item)
        }
        parts = [key for key in kinds if not any(w in key for w in ("token", "schedul", "extract"))]
        raise ModflowError(
            f"{source.name} is a diffusers pipeline of several models: {', '.join(parts)}. Pass "
            f"one, as in hf:{source.root}/{next(iter(parts), 'unet')}, or a file.py:Name that "
            "builds the pipeline."
        ) from None


def _auto_class_for_own_code(own_code: dict[str, Any], architectures: Any) -> str | None:
    """Return the name of the `AutoModel` class that builds a repository's own model, or None.

    `own_code` is the config's `auto_map`, such as `{"AutoModelForCausalLM": "code.Model"}`. The
    entry whose class is among the config's `architectures` is preferred.
    """
    classes = {
        auto: str(target).rpartition(".")[2]
        for auto, target in own_code.items()
        if auto.startswith("AutoModel")
    }
    meant = [auto for name in architectures for auto, cls in classes.items() if cls == name]
    likely = [f"AutoModel{head}" for head in (*_heads_of(architectures), *_DEFAULT_HEADS)]
    return next((auto for auto in (*meant, *likely, *classes) if auto in classes), None)


def _heads_of(architectures: Any) -> list[str]:
    """Return the heads that architectures suggest: `ForCausalLM` for `LlamaForCausalLM`."""
    endings = [name[name.rfind("For") :] for name in architectures if "For" in name]
    known = [
        heads
        for end, heads in _HEADS_BY_ENDING.items()
        if any(a.endswith(end) for a in architectures)
    ]
    return [*endings, *(head for heads in known for head in heads)]


def _library_model(transformers: Any, config: Any, name: str) -> Any:
    """Build the class that the config's `architectures` names, from transformers' own code.

    If transformers lacks that class, build the model with the same kind of head, or else without a
    head, and print a note that says which class was built.
    """
    architectures = config.architectures or ()
    for architecture in architectures:
        cls = getattr(transformers, architecture, None)
        if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel):
            return cls(config)
    is_timm_classifier = hasattr(config, "pretrained_cfg") and config.num_labels
    model = None
    for head in ["ForImageClassification"] if is_timm_classifier else _heads_of(architectures):
        try:
            model = getattr(transformers, f"AutoModel{head}").from_config(config)
            break
        except (AttributeError, ValueError):  # The head does not exist for this model.
            continue
    result = transformers.AutoModel.from_config(config) if model is None else model
    if architectures:
        note = (
            f"note: {name} is for {architectures[0]}, which transformers does not have. This is "
            f"{type(result).__name__}{', without the head' if model is None else ''}."
        )
        print(printable(note), file=sys.stderr)
    return result


def _http_status(error: BaseException | None) -> int | None:
    """Return the HTTP status behind an error or its direct cause, or None if there is none."""
    errors = (error, error and error.__cause__)
    codes = (getattr(getattr(each, "response", None), "status_code", None) for each in errors)
    return next(filter(None, codes), None)


def _download(source: _Source, filename: str) -> Path:
    """Return the cached path of a file from the hub, or raise an error that names the cause."""
    name = source.name
    hub = import_extra("huggingface_hub", "hf", "An hf: model")
    errors = import_extra("huggingface_hub.errors", "hf", "An hf: model")
    try:
        return Path(hub.hf_hub_download(source.root, filename, **source.options))
    except Exception as error:
        status = _http_status(error)
        if isinstance(error, errors.GatedRepoError):
            problem = (
                f"{name} is gated. Accept its terms at https://huggingface.co/{source.root} and "
                "log in with `hf auth login`, or pass a folder that holds its config.json."
            )
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            problem = (
                f"{name} was not found, as a folder or on the hub. Check the spelling "
                "(owner/name); for a private model, log in with `hf auth login`."
            )
        elif isinstance(error, errors.RevisionNotFoundError):
            problem = f"{source.root} has no such revision. Put a branch, tag or commit after @."
        elif status == 404:
            problem = f"{name} was not found on the hub, or has no config.json. Check the spelling."
        elif status in (401, 403):
            problem = (
                f"{name} was not found, or is private: the hub refused access. Check the name."
            )
        else:
            problem = (
                f"The hub cannot be reached, and {name} is not in the local cache. Check the "
                "connection and HF_HUB_OFFLINE, or pass a folder that holds its config.json."
            )
        raise ModflowError(problem) from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        declared = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModflowError(
            f"Cannot read {path}: {error}. hf: takes a folder as save_pretrained writes it."
        ) from error
    if not isinstance(declared, dict):
        raise ModflowError(f"{path} is not a transformers config: it must hold a JSON object.")
    return declared
