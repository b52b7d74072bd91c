"""A transformers model from its config alone, without weights."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch

from modflow.errors import ModflowError, import_extra, suggestion


def build_from_hub(name: str, overrides: dict[str, Any], trust_remote_code: bool) -> Any:
    transformers = import_extra("transformers", "hf", "An hf: model")
    local = Path(name).expanduser()
    local = local.parent if local.name == "config.json" else local
    source = str(local) if local.is_dir() else name
    declared = _read(local / "config.json" if local.is_dir() else _download(name))
    own_code = declared.get("auto_map") or {}
    is_built_in = declared.get("model_type") in transformers.CONFIG_MAPPING
    if own_code and not is_built_in and not trust_remote_code:
        raise ModflowError(
            f"{name} brings its own model code, which would run on this machine. "
            "If you trust it, add --trust-remote-code."
        )
    trust = {"trust_remote_code": trust_remote_code}
    try:
        config, unknown = transformers.AutoConfig.from_pretrained(
            source, return_unused_kwargs=True, **trust, **overrides
        )
        if wrong := sorted(unknown.keys() & overrides.keys()):
            hint = suggestion(wrong[0], config.to_dict())
            raise ModflowError(f"The config of {name} has no setting {wrong[0]!r}.{hint}")
        base = transformers.PreTrainedModel  # on older torch, importing it under `meta` fails
        with torch.device("meta"):
            if own_code and trust_remote_code:
                auto = max((key for key in own_code if key.startswith("AutoModel")), key=len)
                return getattr(transformers, auto).from_config(config, **trust)
            for architecture in config.architectures or ():
                cls = getattr(transformers, architecture, None)
                if isinstance(cls, type) and issubclass(cls, base):
                    return cls(config)
            return transformers.AutoModel.from_config(config, **trust)
    except ModflowError:
        raise
    except Exception as error:
        raise ModflowError(
            f"transformers {transformers.__version__} cannot build {name}: {error}"
        ) from error


def _download(name: str) -> Path:
    hub = import_extra("huggingface_hub", "hf", "An hf: model")
    errors = import_extra("huggingface_hub.errors", "hf", "An hf: model")
    try:
        return Path(hub.hf_hub_download(name, "config.json"))
    except Exception as error:
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        status = getattr(getattr(error, "response", None), "status_code", status)
        if isinstance(error, errors.GatedRepoError):
            problem = (
                f"{name} is gated. Accept its terms at https://huggingface.co/{name} and log in "
                "with `hf auth login`, or pass a folder that holds its config.json."
            )
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            problem = (
                f"{name} was not found, as a folder or on the hub. Check the spelling "
                "(owner/name); for a private model, log in with `hf auth login`."
            )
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


def _read(path: Path) -> dict[str, Any]:
    try:
        declared = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModflowError(
            f"Cannot read {path}: {error}. hf: takes a folder as save_pretrained writes it."
        ) from error
    if not isinstance(declared, dict):
        raise ModflowError(f"{path} is no transformers config.")
    return declared
