"""Which request fields a server takes. Hosted ones refuse vLLM's, and some refuse standard ones."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Self

from criticr_jax.agent.language_model import Form, Sampling

_FORMS = ("structured_outputs", "response_format")
_EXTENSIONS = (
    "top_k",
    "min_p",
    "repetition_penalty",
    "include_stop_str_in_output",
    "add_special_tokens",
)
# They are given up one at a time, in this order.
_STANDARD = (
    "response_format",
    "max_tokens",
    "stop",
    "n",
    "top_p",
    "presence_penalty",
    "frequency_penalty",
    "temperature",
)


@dataclasses.dataclass(frozen=True)
class Dialect:
    is_vllm: bool
    """Such a server takes every sampling field, so its refusals are never about them."""
    refused: tuple[str, ...] = ()

    def body(self, request: dict[str, Any], sampling: Sampling) -> dict[str, Any]:
        body = sampling.fields() | request
        if sampling.log_probabilities:
            # For raw text it counts the alternatives to list beside each chosen token.
            body["logprobs"] = True if "messages" in body else 0
        if "max_tokens" in self.refused:
            body["max_completion_tokens"] = body["max_tokens"]
        # Other servers may ignore vLLM's field instead of refusing it.
        if sampling.form and self.is_vllm and "structured_outputs" not in self.refused:
            body["structured_outputs"] = {"regex": sampling.form.regex}
        elif sampling.form and "response_format" not in self.refused:
            *earlier, last = body["messages"]
            body["messages"] = [
                *earlier,
                last | {"content": last["content"] + _as_json(sampling.form)},
            ]
            body["response_format"] = _json_format(sampling.form)
        return {name: value for name, value in body.items() if name not in self.refused}

    def plainer(self, sent: Mapping[str, Any], refusal: str) -> Self | None:
        """What to try after a refusal: no fields that it names, or else none that are rare."""
        rare = [name for name in (_FORMS if self.is_vllm else _EXTENSIONS) if name in sent]
        standard = [name for name in (() if self.is_vllm else _STANDARD) if name in sent]
        for dropped in (
            [name for name in rare if _is_named(name, refusal)],
            [name for name in standard if _is_named(name, refusal)][:1],
            rare,
            [name for name in _FORMS if name in sent],
        ):
            if dropped:
                return dataclasses.replace(self, refused=(*self.refused, *dropped))
        return None


def _is_named(field: str, refusal: str) -> bool:
    edge = "['\"`]" if field == "n" else r"\b"
    return re.search(edge + field + edge, refusal) is not None


def _as_json(form: Form) -> str:
    notes = (field.get("description", "") for field in form.json_properties.values())
    return f"\n\nReply in JSON, with the keys {', '.join(form.json_properties)}.{' '.join(notes)}"


def _json_format(form: Form) -> dict[str, Any]:
    schema = {
        "type": "object",
        "properties": form.json_properties,
        "required": list(form.json_properties),
        "additionalProperties": False,
    }
    return {
        "type": "json_schema",
        "json_schema": {"name": "reply", "strict": True, "schema": schema},
    }
