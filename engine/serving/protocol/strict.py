"""The base of request bodies. A parameter that would have an effect is taken or refused, and never ignored."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from branchwise.engine.serving.protocol.errors import APIError

# Of OpenAI, vLLM, SGLang and llama.cpp. At these values they have no effect.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(["best_of", "repeat_penalty", "length_penalty", "typical_p", "num_beams"], 1),
    **dict.fromkeys(["min_p", "top_a", "min_tokens", "top_logprobs", "priority"], 0),
    **dict.fromkeys(["echo", "store", "include_obfuscation", "use_beam_search", "include_stop_str_in_output"], False),
    **dict.fromkeys(["no_stop_trim", "continue_final_message", "continuous_usage_stats", "return_token_ids"], False),
    **dict.fromkeys(["skip_special_tokens", "spaces_between_special_tokens", "add_generation_prompt"], True),
    **{name: [] for name in ("tools", "functions", "annotations", "stop_token_ids", "bad_words")},
    "background": False,
    "logit_bias": {},
    "suffix": "",
    "modalities": ["text"],
    "truncation": "disabled",
}
# These have no effect at any value.
_LABELS = (
    *("user", "metadata", "safety_identifier", "service_tier", "tool_choice", "parallel_tool_calls", "max_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prompt_cache_breakpoint", "cache_control"),
    *(
        "name",
        "provider_specific_fields",
        "reasoning_content",
        "parsed",
    ),  # parts of a reply, which come back as history
)
_STATEFUL = "store", "background", "previous_response_id", "conversation", "prompt"
NO_STATE = "This server stores no responses. Send the whole conversation with each request."


class Strict(BaseModel):
    # The schema allows other properties, since those with no effect are accepted.
    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, json_schema_extra={"additionalProperties": True}
    )

    @model_validator(mode="before")
    @classmethod
    def _without_what_has_no_effect(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if not cls._has_no_effect(key, value)}

    @classmethod
    def _has_no_effect(cls, key: str, value: Any) -> bool:
        if value is None or (key == "logprobs" and value is False):
            return True
        return key not in cls.model_fields and (key in _LABELS or value == _NEUTRAL.get(key))


def refusal_of(fault: Mapping[str, Any]) -> APIError:
    """Converts one of FastAPI's validation errors to an OpenAI-style error."""
    param = ".".join(map(str, fault["loc"][1:]))[:200]
    if not param:
        return APIError(400, "The body must be a JSON object.", "invalid_json")
    if fault["type"] == "extra_forbidden":
        remedy = f"Omit it. {NO_STATE}" if param in _STATEFUL else "Omit it."
        return APIError(400, f"The parameter {param} is not supported. {remedy}", "unsupported_parameter", param)
    code = "missing_required_parameter" if fault["type"] == "missing" else "invalid_value"
    return APIError(400, f"{param}: {fault['msg']}.", code, param)


def invalid(param: str, rule: str) -> APIError:
    return APIError(400, f"{param} {rule}.", "invalid_value", param)
