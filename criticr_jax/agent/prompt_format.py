"""What a model's tokeniser decides: its chat template, its control tokens and a prompt's length."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from criticr_jax.agent.tags import disarm
from criticr_jax.data.errors import CriticrError
from criticr_jax.data.hub_timeouts import limit_hub_timeouts

Messages = Sequence[Mapping[str, str]]

_LIKE_A_CONTROL_TOKEN = re.compile(r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,40}\]")
_THROUGH_A_WHOLE_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)
_FOLLOWERS = ("", "\n", "\n\n", " ", "<", "a")
_LONGEST_TOKEN_BYTES = 128


class PromptFormat:
    def __init__(self, name: str, template_options: Mapping[str, Any] | None = None) -> None:
        limit_hub_timeouts()
        import transformers

        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise CriticrError(
                f"The tokeniser of {name} cannot be loaded ({str(error).strip().splitlines()[0]}). "
                "Check the name; for a model that a server renames, set --reasoner-tokenizer."
            ) from None
        self._tokenizer: Any = tokenizer
        self._template_options = template_options or {}
        added = tokenizer.added_tokens_decoder.values()
        self._control_tokens = {token.content for token in added if token.special}
        adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        self._bos = tokenizer.bos_token if adds_bos else ""
        # A prompt is mostly the paragraphs of the one before it.
        self._count = functools.lru_cache(2**13)(lambda text: len(self.token_ids(text)))
        self._unsettled_end = functools.cache(self._measure_unsettled_end)

    def plain(self, text: str) -> str:
        return self._bos + text

    def render(self, messages: Messages) -> str:
        """With the assistant's turn left open."""
        # As in Search-R1, a base model that has no template reads the messages as they are.
        if not self._tokenizer.chat_template:
            return self.plain("\n".join(message["content"] for message in messages))
        return self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, **self._template_options
        )

    def disarm(self, text: str) -> str:
        """A control token in a passage would end the message, and start one of its own."""

        def replace(found: re.Match[str]) -> str:
            is_control = found[0] in self._control_tokens
            return disarm(found[0], _LIKE_A_CONTROL_TOKEN) if is_control else found[0]

        return _LIKE_A_CONTROL_TOKEN.sub(replace, text)

    def token_ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def fits(self, prompt: str, tokens: int) -> bool:
        """Tokenises as little as it can, since that holds up every question."""
        size = len(prompt.encode())
        if not tokens <= size <= tokens * _LONGEST_TOKEN_BYTES:
            return size < tokens
        # Cutting a text changes its count by a token or two at each cut.
        generous = sum(self._count(paragraph) + 4 for paragraph in prompt.split("\n\n"))
        return generous < 0.9 * tokens or len(self.token_ids(prompt)) <= tokens

    def settled(self, text: str, ending: str | None) -> str:
        r"""The start of the text that has the same tokens whatever follows it.

        Qwen ends `</think>\n` with the one token `>\n`. Given `</think>`, it would go on from a
        token that it did not write.
        """
        if ending:
            return text[: len(text) - self._unsettled_end(ending)]
        found = _THROUGH_A_WHOLE_WORD.match(text)
        return found[0] if found else ""

    def _measure_unsettled_end(self, ending: str) -> int:
        continued = [self.token_ids(ending + follower) for follower in _FOLLOWERS]
        for cut in range(len(ending)):
            start = self.token_ids(ending[: len(ending) - cut])
            if all(ids[: len(start)] == start for ids in continued):
                return cut
        return len(ending)
