"""What the reasoner, judge and refiner are told. Fixed text comes first, for the prefix cache."""

import re
from pathlib import Path

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.locations import require_file

SEARCH_R1 = """\
Work out the answer to the question below. Each time you get new evidence, first think between \
<think> and </think>. To look something up, write a query between <search> and </search>; the \
results will appear between <information> and </information>. Search as often as you need. If the \
results fall short, say in your thought what they lack and how the query could be better. Once you \
know the answer, write it between <answer> and </answer> in a few words, with no explanation.
Question: {question}
"""

R1_SEARCHER = """\
The User asks a question and the Assistant answers it. The Assistant first reasons between <think> \
and </think>, then gives a short answer between <answer> and </answer>. While reasoning it may \
look up a single fact by writing keywords between <|begin_of_query|> and <|end_of_query|>; the \
results then appear between <|begin_of_documents|> and <|end_of_documents|>. If they fall short, \
the Assistant says what they lack and how the query could be better.

User:{question}
Assistant: <think>"""

REACT = """\
Work out the answer to the question below, one step at a time. Write each step as two lines, and \
then stop:
Thought: what you know so far. If the last results fell short, say what they lack and how the \
query could be better.
Action: search[a query about one fact]
The results will follow as an Observation. Once you know the answer, give it in a few words, with \
no explanation:
Thought: why that is the answer.
Action: finish[the answer]

Question: {question}
"""

REACT_PROBE = (
    "Stop searching, and give your best answer now, with no thought before it:\n"
    "Action: finish[the answer]"
)

JUDGE = """\
A search agent is answering a question one sub-query at a time. Decide whether the retrieved \
passages settle the current sub-query. They need not answer the whole question. Only judge: do not \
answer, and do not rewrite the query. Reply in this form:
<satisfactory>yes or no</satisfactory>
<reason>one sentence; if no, name the fact that is missing</reason>

Question: {question}
Current sub-query: {query}
Retrieved passages:
{passages}"""

JUDGE_TRACE = "\nThe agent's thought after reading them:\n{trace}"

REFINER = """\
A search failed to find what an agent needs. Write a short instruction for the retriever and a \
short query, both aimed at the missing fact. Reply in this form:
<instruction>the new instruction</instruction>
<query>the new query</query>

Question: {question}
Failed query: {query}
Failed instruction: {instruction}
Why it failed: {reason}"""

QUESTION_WRITER = """\
Write one question that a person might ask, and that the passage below answers. The person has not \
seen the passage, so name the subject in full, and do not mention the passage. The answer must be \
a few words copied exactly from the passage, and not yes or no. Reply in this form:
<question>the question</question>
<answer>the answer</answer>

Passage:
{passage}"""


def fill(template: str, **slots: str) -> str:
    """Other braces stay as they are, in the template and in what is put into it."""
    return re.sub(r"\{(\w+)\}", lambda slot: slots.get(slot[1], slot[0]), template)


def read_template(path: Path | None, default: str, *required: str) -> str:
    if path is None:
        return default
    require_file(path)
    try:
        template = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise CriticrError(f"{path} is not UTF-8. Save the file as UTF-8.") from None
    for slot in required:
        if f"{{{slot}}}" not in template:
            raise CriticrError(f"{path} has no {{{slot}}}. Put it where that text belongs.")
    return template
