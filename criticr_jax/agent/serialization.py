"""The stored form of the agent's settings.

The keys are format version 1. They stay as they are when an attribute is renamed or added.
"""

from typing import Any

from criticr_jax.agent.settings import BUILTIN, AgentSettings
from criticr_jax.data.folders import omit_defaults

_VALUES_OF_MISSING_KEYS = {
    "structured_outputs": True,
    "thinking_tokens": 4096,
    "reasoner_options": {},
    "builtin_searches": "two",
    "all_reasons": False,
    "probe_tokens": 64,
    "critic_options": {},
    "query_template": "{query}",
}


def serialize_agent_settings(settings: AgentSettings) -> dict[str, Any]:
    """Returns the settings that decide a trajectory, apart from the prompt templates."""
    loop = settings.loop
    record = {
        "reasoner_tokenizer": settings.reasoner_tokenizer,
        "sampling_temperature": settings.sampling_temperature,
        "context_tokens": settings.context_tokens,
        "reasoner": settings.reasoner,
        "critic": settings.critic_model,
        "protocol": settings.protocol,
        "builtin_searches": settings.builtin_searches,
        "reasoner_tokens": settings.reasoner_tokens,
        "trace_tokens": settings.trace_tokens,
        "critic_tokens": settings.critic_tokens,
        "k": loop.k,
        "refinements": loop.refinements,
        "max_searches": loop.max_searches,
        "instruction": loop.instruction,
        "traces": loop.traces,
        "skip_rejected": loop.skip_rejected,
        "structured_outputs": settings.structured_outputs,
        "thinking_tokens": settings.thinking_tokens,
        "reasoner_options": settings.reasoner_options,
        "all_reasons": settings.all_reasons,
        "probe_tokens": settings.probe_tokens,
        "critic_options": settings.critic_options,
        "query_template": loop.query_template,
    }
    if settings.reasoner != BUILTIN:
        del record["builtin_searches"]
    return omit_defaults(record, _VALUES_OF_MISSING_KEYS)
