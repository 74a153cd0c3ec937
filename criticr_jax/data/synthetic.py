"""The demo's synthetic sample: an invented craft, with invented instruments and makers.

Passages about one instrument differ in a single fact and share a field's jargon with all the
others, which a general-purpose embedder has not learnt to look past.
"""

import json
import random
from pathlib import Path
from typing import Any

from criticr_jax.data.questions import Question, write_questions

_INSTRUMENTS, _EVALUATED_INSTRUMENTS = 45, 15
_ONSETS = (
    "b",
    "br",
    "d",
    "dr",
    "f",
    "g",
    "h",
    "k",
    "l",
    "m",
    "n",
    "p",
    "r",
    "s",
    "t",
    "th",
    "v",
    "z",
)
_VOWELS = ("a", "e", "i", "o", "u")
_ENDINGS = ("n", "l", "r", "sk", "th", "m", "x", "nd")
_METALS = ("copper", "brass", "silver", "pewter", "bronze", "iron", "tin", "nickel", "zinc")

# Each fact: how a passage states it, and how a question asks for it.
_INSTRUMENT_FACTS = {
    "maker": ("The {name} was built by {maker}.", "Who built the {name}?"),
    "year": ("The {name} was completed in {year}.", "When was the {name} completed?"),
    "town": ("The {name} is kept in {town}.", "Where is the {name} kept?"),
    "metal": ("The {name} is made of {metal}.", "What is the {name} made of?"),
}
_MAKER_FACTS = {
    "birthplace": (
        "{maker} was born in {birthplace}.",
        "Where was the builder of the {name} born?",
    ),
    "death": ("{maker} died in {death}.", "When did the builder of the {name} die?"),
}
_LORE = (
    "Every {0} must be {1}ed before its {2} settles.",
    "In tidecraft, a {0} is prized for the {1} of its {2}.",
    "Guild records list each {0} by {1} and by {2}.",
    "A worn {0} loses its {1} unless the {2} is renewed.",
    "Apprentices learn the {0} before the {1} and the {2}.",
    "Collectors still argue over the {0}, the {1} and the {2}.",
)


def write_sample(folder: Path, seed: int) -> dict[str, Any]:
    """Returns the files, under the names of `run`'s settings."""
    passages, training, evaluation = generate(seed)
    corpus = folder / "corpus.jsonl"
    corpus.write_text("".join(json.dumps(passage) + "\n" for passage in passages), "utf-8")
    write_questions(folder / "train.jsonl", training)
    write_questions(folder / "eval.jsonl", evaluation)
    return {
        "corpus": corpus,
        "questions": folder / "train.jsonl",
        "eval_questions": folder / "eval.jsonl",
    }


def generate(seed: int) -> tuple[list[dict[str, str]], list[Question], list[Question]]:
    """Evaluation questions ask about instruments and makers that no training question does."""
    rng = random.Random(seed)
    used: set[str] = set()

    def word(syllables: int = 2) -> str:
        while True:
            sounds = [rng.choice(_ONSETS) + rng.choice(_VOWELS) for _ in range(syllables)]
            if (made := "".join(sounds) + rng.choice(_ENDINGS)) not in used:
                used.add(made)
                return made

    jargon, kinds = [word() for _ in range(40)], [word() for _ in range(6)]
    passages: list[dict[str, str]] = []
    questions: list[Question] = []
    for _ in range(_INSTRUMENTS):
        facts = {
            "name": f"{word().title()} {rng.choice(kinds)}",
            "maker": f"{word().title()} {word().title()}",
            "year": str(rng.randint(1700, 1799)),
            "town": word().title(),
            "metal": rng.choice(_METALS),
            "birthplace": word().title(),
            "death": str(rng.randint(1800, 1850)),
        }
        ids = {}
        for fact, (statement, question) in (_INSTRUMENT_FACTS | _MAKER_FACTS).items():
            ids[fact] = str(len(passages))
            sentences = [lore.format(*rng.sample(jargon, 3)) for lore in rng.sample(_LORE, 2)]
            sentences.insert(rng.randint(0, 2), statement.format(**facts))
            title = f"Tidecraft register, folio {rng.randint(1, 99)}"
            passages.append({"id": ids[fact], "contents": f"{title}\n{' '.join(sentences)}"})
            two_hops = fact in _MAKER_FACTS
            questions.append(
                Question(
                    id=f"q{ids[fact]}",
                    question=question.format(**facts),
                    golden_answers=(facts[fact],),
                    gold_passage_ids=(ids["maker"], ids[fact]) if two_hops else (ids[fact],),
                    dataset="synthetic",
                )
            )
    unseen = _EVALUATED_INSTRUMENTS * len(_INSTRUMENT_FACTS | _MAKER_FACTS)
    return passages, questions[unseen:], questions[:unseen]
