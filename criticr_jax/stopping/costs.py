"""What a run costs up to each thought, in units of one of the reasoner's tokens."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Self

from criticr_jax.data.trajectories import Role, Trajectory, Usage
from criticr_jax.stopping.settings import RuleSettings

# Without their tables of words, which cost nothing to run.
_READER_BILLIONS, _CROSS_ENCODER_BILLIONS = 0.0425, 0.0106
_CHARACTERS_OF_A_TOKEN = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prices:
    """A token costs in proportion to the parameters of the model that it passes through."""

    tokens: Mapping[Role, tuple[float, float]]
    """Of a prompt token and of a new one."""
    retrieval: float

    @classmethod
    def of(
        cls, settings: RuleSettings, encoder_billions: float, *, builtin: bool, builtin_critic: bool
    ) -> Self:
        unit = _READER_BILLIONS if builtin else settings.reasoner_billions
        prompt, judge = (
            settings.prompt_token_cost,
            (settings.critic_billions or settings.reasoner_billions) / unit,
        )
        reasoner = (1.0 if builtin else prompt), 1.0
        critic = (
            (_CROSS_ENCODER_BILLIONS / unit, 0.0) if builtin_critic else (judge * prompt, judge)
        )
        tokens: dict[Role, tuple[float, float]] = {
            "reasoner": reasoner,
            "trace": reasoner,
            # Live, the built-in agent has found its span already. Only a later probe reads again.
            "probe": (0.0, 0.0) if builtin else reasoner,
            "judge": critic,
            "refiner": critic,
            "stopper": (encoder_billions / unit, 0.0),
        }
        return cls(tokens=tokens, retrieval=settings.retrieval_cost)

    def __call__(self, usage: Mapping[Role, Usage]) -> float:
        total = 0.0
        for role, used in usage.items():
            prompt, new = self.tokens.get(role, (0.0, 0.0))
            total += prompt * used.prompt_tokens + new * used.completion_tokens
            total += self.retrieval * used.calls * (role == "retriever")
        return total

    def through_each_thought(self, run: Trajectory) -> list[float]:
        """With no probes, and then with whatever followed the last thought."""
        turns = [self({"reasoner": used}) for used in run.turn_usage or _estimate_turns(run)]
        searches = [
            sum(self(attempt.usage) or self.retrieval for attempt in search.attempts)
            for search in run.searches
        ]
        steps = itertools.zip_longest([*turns, 0.0], [0.0, *searches], fillvalue=0.0)
        return list(itertools.accumulate(turn + search for turn, search in steps))


def _estimate_turns(run: Trajectory) -> list[Usage]:
    """From the length of the text, for a record that has no count for each turn."""
    read, estimates = len(run.transcript.prompt), []
    for turn in run.transcript.turns:
        written = 0 if run.protocol == "builtin" else len(turn.text)
        tokens = read // _CHARACTERS_OF_A_TOKEN, written // _CHARACTERS_OF_A_TOKEN
        estimates.append(Usage(prompt_tokens=tokens[0], completion_tokens=tokens[1]))
        # An LLM is sent the whole transcript again, and the built-in agent only what is new.
        read = len(turn.evidence) + (read + written) * (run.protocol != "builtin")
    return estimates
