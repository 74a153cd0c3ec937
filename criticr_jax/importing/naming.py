"""Gives each run a unique id that pairs with other runs of its question, and its gold answers."""

import collections
from collections.abc import Iterable

from criticr_jax.data.fingerprints import fingerprint_values
from criticr_jax.data.questions import Question
from criticr_jax.evaluation.answers import normalize
from criticr_jax.importing.runs import Run


class Namer:
    def __init__(self, questions: Iterable[Question], dataset: str) -> None:
        self._dataset = dataset
        self._questions = collections.defaultdict(list)
        for question in questions:
            self._questions[normalize(question.question)].append(question)
        self._uses: collections.Counter[tuple[str, str]] = collections.Counter()
        self.repeats = 0

    def name(self, run: Run) -> Question:
        """A later run of one id becomes `id#2`, `id#3` and so on."""
        text, identifier, dataset, golds = run.question, run.id, run.dataset, run.golden_answers
        if known := self._find(text):
            golds = golds or list(known.golden_answers)
            if identifier in ("", known.id):
                text, identifier, dataset = known.question, known.id, dataset or known.dataset
        if not identifier:
            # A line number would pair unrelated questions of two files.
            position = run.position
            identifier = fingerprint_values([text]) if position is None else str(position)
        dataset = dataset or self._dataset
        first_choice = dataset, f"{identifier}#{run.sample + 1}" if run.sample else identifier
        key = first_choice
        while key in self._uses:
            self._uses[first_choice] += 1
            key = dataset, f"{first_choice[1]}#{self._uses[first_choice]}"
        self._uses[key] = 1
        self.repeats += key != (dataset, identifier)
        # Gold passage ids stay out: imported passages have no ids, so recall would read 0.
        return Question(id=key[1], dataset=dataset, question=text, golden_answers=tuple(golds))

    def _find(self, text: str) -> Question | None:
        """Search-R1 adds a question mark, so a match need not be exact. It must be unambiguous."""
        close = self._questions.get(normalize(text), []) if self._questions else []
        matches = [question for question in close if question.question == text] or close
        return matches[0] if len({match.golden_answers for match in matches}) == 1 else None
