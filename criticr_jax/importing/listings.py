"""Reads the passages back from the listing that an agent was shown."""

import re

from criticr_jax.agent.protocols import CRITIC_R, R1_SEARCHER, SEARCH_R1, AgentProtocol
from criticr_jax.data.retriever import Hit

# What the Critic-R scripts and FireAct show when a retrieval fails.
_FAILED_RETRIEVAL = ("No documents found.", "None")
_NO_TITLE = "No Title"
# R1-Searcher's HotpotQA index holds the cells of a TSV file, some still in their quotes.
_LABELLED = re.compile(r'("?)Title: (.*?) Text: +(.*)\1', re.DOTALL)


def read_listing(listing: str, protocol: AgentProtocol) -> list[Hit]:
    """A listing has no ids or scores. One with no numbering, like a snippet, is one passage."""
    listing = listing.strip()
    if listing in ("", protocol.no_passages, *_FAILED_RETRIEVAL):
        return []
    layout = listing_layout(listing)
    if layout is None or (layout is R1_SEARCHER and protocol is not R1_SEARCHER):
        return [Hit("", 0.0, listing)]
    passages, number = [], 1
    listing = listing.removeprefix(_head(layout, number))
    while listing:
        number += 1
        # Only the next number starts a passage, since a text may hold a list of its own.
        entry, _, listing = listing.partition("\n" + _head(layout, number))
        passages.append(Hit("", 0.0, _contents(entry.rstrip(), layout)))
    return passages


def listing_layout(listing: str) -> AgentProtocol | None:
    layouts = (SEARCH_R1, CRITIC_R, R1_SEARCHER)
    return next((one for one in layouts if listing.lstrip().startswith(_head(one, 1))), None)


def _head(layout: AgentProtocol, number: int) -> str:
    return layout.passage.partition("{title}")[0].format(n=number)


def _contents(entry: str, layout: AgentProtocol) -> str:
    if layout is R1_SEARCHER and (cell := _LABELLED.fullmatch(entry)):
        contents = f"{cell[2]}\n{cell[3]}"
        return contents.replace('""', '"') if cell[1] else contents
    divider = layout.passage.partition("{title}")[2].partition("{text}")[0]
    ends = list(re.finditer(re.escape(divider), entry.partition("\n")[0] + " "))
    if not ends:
        return entry
    # The divider may also stand within a title, as in `(Title: Up (film) awards) It won`.
    end = next((end for end in ends if _is_whole(entry[: end.start()])), ends[0])
    title, text = entry[: end.start()], entry[end.end() :]
    if layout is CRITIC_R and title == _NO_TITLE:
        return text
    return f"{title}\n{text}" if text else title


def _is_whole(title: str) -> bool:
    if title.startswith('"') and (title.endswith('"') or title.count('"') % 2):
        return title.count('"') % 2 == 0
    return title.count("(") <= title.count(")")
