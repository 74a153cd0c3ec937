"""Settings of `convert`. Importing this starts no JAX."""

from typing import Literal

from pydantic import Field

from criticr_jax.data.locations import Location
from criticr_jax.data.settings import InputSettings, OneOrMore


class ConvertConfig(InputSettings):
    files: OneOrMore[Location]
    """Search-R1, R1-Searcher or ReAct transcripts, or Critic-R's trajectory or training files."""
    out: Location
    """The folder for the trajectories."""
    protocol: Literal["search-r1", "critic-r", "r1-searcher", "react"] | None = None
    """How raw transcripts write searches and answers. Unset, it is detected for each."""
    questions: OneOrMore[Location] | None = None
    """Question files, matched by text, that supply missing gold answers, ids and data sets."""
    dataset: str = Field(default="questions", min_length=1)
    """The data set of the runs that name none."""
