"""Searches for an input that reaches all parts of a transformers model.

The library names its arguments by convention: `input_ids`, `pixel_values`, `input_features`. The
search adds an image and then a sound to the text, trying the forms from `modalities.py` until the
model runs.

A model such as LLaVA also needs a placeholder token in the text for each row of the image's
features, and their number is not known in advance. So the first attempt has one placeholder. If its
trace shows that the vision tower gave features of shape (1, 576, 4096), and 4096 is the text's
width, the next attempt has 576.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import inf, prod
from typing import Any

import torch
from torch import fx

from modflow.tracing.dependencies import downstream
from modflow.tracing.facts import InputFacts, RunFacts, facts_of, shapes_of
from modflow.tracing.inputs import modalities
from modflow.tracing.inputs.example import Example, Generated, signature
from modflow.tracing.inputs.modalities import ConfigLookup, Inputs

_TOKENS = 16  # The length of a generated text.
_FIRST_WORD = 5  # Lower ids tend to be special tokens.


@dataclass(frozen=True)
class _Part:
    """An image or a sound, and how many tokens in the text stand for it."""

    kind: str
    inputs: Inputs
    tokens: int = 1
    is_aligned: bool = True  # Whether each token gets one row of features.


def follows_conventions(model: Any) -> bool:
    """Return whether the model looks like one of transformers', with a config and a main input."""
    return hasattr(model, "main_input_name") and hasattr(getattr(model, "config", None), "to_dict")


class Search:
    """Tries example inputs on a model, adding each modality in the first form that runs."""

    def __init__(self, model: Any) -> None:
        self._model, self._config = model, model.config
        named = [
            each
            for each in signature(model)
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
        self._accepted = [parameter.name for parameter in named]
        self._required = [each.name for each in named if each.default is each.empty]
        self._text = ConfigLookup(self._config, "text", "language", "llm")

    def run(self, attempt: Callable[[Example], RunFacts]) -> None:
        """Call `attempt` on each candidate. It traces the example, and keeps the best.

        If every candidate fails, the one that got furthest is tried with optional arguments added.
        """
        tried: list[tuple[float, Example]] = []

        def attempt_and_note(example: Example) -> RunFacts:
            run = attempt(example)
            tried.append((len(run.nodes) if run.failure else inf, example))
            return run

        self._try_forms(attempt_and_note)
        reach, furthest = max(tried, key=lambda pair: pair[0], default=(inf, Example((), {})))
        for more in self._optional_arguments(furthest) if reach < inf else ():
            if not attempt(replace(furthest, kwargs=furthest.kwargs | more)).failure:
                return

    def _optional_arguments(self, example: Example) -> Iterator[Inputs]:
        """Yield sets of arguments that are declared optional, but that some models need."""
        given = {name: tuple(item.shape) for name, item in example.kwargs.items()}
        found: Inputs = {}
        if "input_ids" in given:
            found["bbox"] = torch.zeros(*given["input_ids"], 4, dtype=torch.long)
            found["attention_mask"] = torch.ones(given["input_ids"], dtype=torch.long)
        for name, shape in given.items():
            if name.endswith(("input_features", "_mel")):
                masks = (f"{name}_mask", "attention_mask")
                found |= dict.fromkeys(masks, torch.ones(1, max(shape), dtype=torch.bool))
        if more := {k: v for k, v in found.items() if k in self._accepted and k not in given}:
            yield more
        if "use_cache" in self._accepted:
            yield {"use_cache": False}

    def _try_forms(self, attempt: Callable[[Example], RunFacts]) -> None:
        """Try the forms of an image and then of a sound, or text alone as a last resort."""
        forms = {kind: list(self._forms(kind)) for kind in ("image", "audio")}
        needed = {
            kind: _Part(kind, each[0])
            for kind, each in forms.items()
            if each and not each[0].keys().isdisjoint(self._required)
        }
        found: dict[str, _Part] = {}
        for kind, each in forms.items():
            for inputs in each:
                if part := self._fit_token_count(_Part(kind, inputs), {**needed, **found}, attempt):
                    found[kind] = part
                    break
        if not found and not needed and (example := self._example([])).kwargs:
            attempt(example)

    def _forms(self, kind: str) -> Iterator[Inputs]:
        """Return the candidate inputs for one modality, "image" or "audio"."""
        if kind == "image":
            return modalities.images(self._config, self._accepted)
        masks = self._accepted if self._token_setting(kind) else self._required
        return modalities.sounds(self._model, self._accepted, [m for m in masks if "mask" in m])

    def _fit_token_count(
        self, part: _Part, others: dict[str, _Part], attempt: Callable[[Example], RunFacts]
    ) -> _Part | None:
        """Return the part with a number of placeholder tokens at which the model runs, or None.

        `others` are the parts to pass along with it, by kind.
        """
        run = attempt(self._example([*(others | {part.kind: part}).values()]))
        width = self._text.number("hidden_size", "d_model", default=0)
        shapes = _feature_shapes(run, set(part.inputs)) if self._token_setting(part.kind) else []
        rows = [prod(shape[:-1]) for shape in shapes if shape[-1] == width]
        counts = [(count, True) for count in list(dict.fromkeys(rows[::-1]))[:2]]
        # In a default config the encoder's width often differs from the text's. The model then
        # spreads the features' values over the tokens regardless of rows.
        if shapes and run.failure and not run.failure.call.index:
            counts.append((max(1, prod(shapes[-1]) // (width or 1)), False))
        for tokens, is_aligned in dict.fromkeys(counts):
            if tokens != part.tokens:
                part = replace(part, tokens=tokens, is_aligned=is_aligned)
                run = attempt(self._example([*(others | {part.kind: part}).values()]))
            if not run.failure:
                break
        return None if run.failure else part

    def _token_setting(self, kind: str) -> str | None:
        """Return the config's name for a modality's placeholder token, or None if it uses none."""
        names = (f"{kind}_token_id", f"{kind}_token_index")
        found = next((name for name in names if hasattr(self._config, name)), None)
        return found if "input_ids" in self._accepted else None

    def _example(self, parts: list[_Part]) -> Example:
        """Return an example with these parts, a text, and the required arguments of known shape."""
        example = Example((), {})
        length = self._length()
        if "input_ids" in self._accepted:
            example.kwargs["input_ids"] = Generated((1, length))
        if spliced := [part for part in parts if self._token_setting(part.kind)]:
            self._splice(spliced, example)
        for part in parts:
            example.kwargs |= {name: _fresh(given) for name, given in part.inputs.items()}
        if self._takes_decoder_ids():
            example.kwargs["decoder_input_ids"] = Generated((1, length))
        main = [name for name in self._accepted if name == self._model.main_input_name]
        for name in self._required + ([] if example.kwargs else main):
            if name not in example.kwargs and (shape := self._shape(name, length)):
                example.kwargs[name] = Generated(shape)
        return example

    def decoder_ids(self, given: Example) -> torch.Tensor | None:
        """Return ids for the model's decoder, or None if it has none or `given` feeds it."""
        shapes = [item.shape for item in given.named.values() if isinstance(item, Generated)]
        is_fed = not given.named.keys().isdisjoint({"decoder_input_ids", "decoder_inputs_embeds"})
        if is_fed or not self._takes_decoder_ids() or not shapes or not shapes[0]:
            return None
        return torch.full((shapes[0][0], self._length()), _FIRST_WORD, device=given.device)

    def _takes_decoder_ids(self) -> bool:
        has_decoder = getattr(self._config, "is_encoder_decoder", False) or any(
            hasattr(self._model, name) for name in ("decoder", "text_decoder")
        )
        return has_decoder and "decoder_input_ids" in self._accepted

    def _length(self) -> int:
        """Return the length of a generated text. Some configs give -1 for no limit."""
        return min(_TOKENS, self._text.number("max_position_embeddings", default=_TOKENS) % 2**31)

    def _splice(self, parts: list[_Part], example: Example) -> None:
        """Give the example a text with each part's placeholder tokens, as a processor would."""
        special = [item for key, item in vars(self._config).items() if "token" in key]
        words = [word for word in range(_FIRST_WORD, _FIRST_WORD + _TOKENS) if word not in special]
        del words[_TOKENS // 2 :]
        vocabulary = self._text.number("vocab_size", default=_FIRST_WORD + 2 * _TOKENS)
        ids, types = [*words], [0] * len(words)
        for spare, part in enumerate(parts, _FIRST_WORD + _TOKENS):
            name = self._token_setting(part.kind) or ""
            token = getattr(self._config, name)
            # A default config may have no usable token, so an unused id is set for the run.
            if not isinstance(token, int) or not 0 <= token < vocabulary:
                token = spare
                holders = [self._config, *(m for m in self._model.modules() if name in vars(m))]
                example.settings += [(holder, name, token) for holder in holders]
            start = getattr(self._config, "vision_start_token_id", None)
            if part.kind == "image" and isinstance(start, int) and start < vocabulary:
                ids.append(start)
                types.append(0)
            ids += [token] * part.tokens + words
            mark = int(part.kind == "image" and part.is_aligned)
            types += [mark] * part.tokens + [0] * len(words)
        example.kwargs["input_ids"] = torch.tensor([ids])
        for name in self._accepted:
            if name.endswith("token_type_ids"):
                example.kwargs[name] = torch.tensor([types], dtype=torch.long)

    def _shape(self, name: str, length: int) -> tuple[int, ...] | None:
        """Return the conventional shape of an argument for a text of `length` tokens, or None."""
        lookup = ConfigLookup(self._config)
        if name.endswith(("input_ids", "attention_mask")):
            return 1, length
        if name.endswith(("hidden_states", "_embeds")):
            return 1, length, lookup.number("hidden_size", "d_model", default=1)
        if name == "past_values":
            channels = lookup.values("num_input_channels")[:1]
            return 1, lookup.number("context_length", default=_TOKENS), *channels
        return None


def _fresh(given: Any) -> Any:
    """Return a new `Generated` for each example, because `Example.fit_to` modifies it."""
    return Generated(given.shape) if isinstance(given, Generated) else given


def _feature_shapes(run: RunFacts, names: set[str]) -> list[tuple[int, ...]]:
    """Those of the float results that these inputs gave without the text, in order."""

    def reached_by(inputs: set[str]) -> set[fx.Node]:
        return downstream(run.nodes, lambda each: type(each) is InputFacts and each.name in inputs)

    own = reached_by(names) - reached_by({"input_ids"})
    results = (facts_of(node).results[:1] for node in run.nodes if node in own)
    shapes = shapes_of([spec for specs in results for spec in specs if spec.is_floating])
    return [shape for shape in shapes if len(shape) > 1]
