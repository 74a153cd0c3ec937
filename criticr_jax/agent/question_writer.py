"""An LLM writes a question about one passage."""

import re

from criticr_jax.agent import prompts
from criticr_jax.agent.language_model import Call, Form, LanguageModel, Sampling
from criticr_jax.agent.roles import Episode
from criticr_jax.agent.settings import AgentSettings
from criticr_jax.agent.tags import disarm, read_field
from criticr_jax.data.trajectories import Transcript

_RESERVED = re.compile(r"</?(?:question|answer|think)>")
_FORM = Form(
    regex=r"<question>[^<\n]{1,300}</question>\n<answer>[^<\n]{1,100}</answer>",
    json_properties={"question": {"type": "string"}, "answer": {"type": "string"}},
)


async def write_question(
    model: LanguageModel, settings: AgentSettings, passage: str
) -> tuple[str, str]:
    """The question and its answer; either is empty if the reply lacks it."""
    sampling = Sampling(
        max_tokens=settings.reasoner_tokens,
        temperature=settings.sampling_temperature,
        form=_FORM if settings.structured_outputs else None,
    )
    shown = model.disarm(disarm(passage, _RESERVED))
    message = {"role": "user", "content": prompts.fill(prompts.QUESTION_WRITER, passage=shown)}
    reply = await model.chat([message], sampling, Call(Episode("", Transcript()), "reasoner"))
    return read_field(reply.text, "question"), read_field(reply.text, "answer")
