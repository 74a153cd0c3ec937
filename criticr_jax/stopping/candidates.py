"""The feature sets that are scored, and the pairs of features and rule that compete."""

import dataclasses

from criticr_jax.stopping.features import PROBES, features_in, sources_of
from criticr_jax.stopping.rules import Cap, FourState, LittleToGain
from criticr_jax.stopping.settings import RuleName

WINDOWS = (1, 3, 5)
PAPERS_THRESHOLDS = FourState(quality=0.3, utility=0.2)

_PAPER = "unsupervised", "supervised"
_RECORD = "critic", "progress", "question"
_PROBES = "probe", "agreement", "answer"
FEATURE_SETS = {
    "unsup.": ("unsupervised",),
    "sup.": ("supervised",),
    "probe": ("probe",),
    "unsup. + sup.": _PAPER,
    "unsup. + probe": ("unsupervised", "probe"),
    "sup. + probe": ("supervised", "probe"),
    "all 17": (*_PAPER, "probe"),
    "all 17 + agreement": (*_PAPER, "probe", "agreement"),
    "all 17 + critic": (*_PAPER, "probe", "critic"),
    "unsup. + critic": ("unsupervised", "critic"),
    "probe + agreement": ("probe", "agreement"),
    "shared": ("shared",),
    "unsup. + shared": ("unsupervised", "shared"),
    "record": _RECORD,
    "record + shared": ("shared", *_RECORD),
    "record + probes": (*_PROBES, *_RECORD),
    "all but sup.": ("unsupervised", "shared", *_PROBES, *_RECORD),
}


@dataclasses.dataclass(frozen=True)
class Candidate:
    kind: type[FourState | LittleToGain | Cap]
    families: tuple[str, ...]

    @property
    def features(self) -> tuple[str, ...]:
        return features_in(self.families)

    @property
    def sources(self) -> list[str]:
        return sources_of(self.features)

    @property
    def reads_probes(self) -> bool:
        return PROBES in self.sources


CANDIDATES: dict[RuleName, Candidate] = {
    "paper": Candidate(FourState, _PAPER),
    "shared": Candidate(FourState, FEATURE_SETS["unsup. + shared"]),
    "signals": Candidate(FourState, (*_PAPER, "probe", "agreement", "critic")),
    "gain-paper": Candidate(LittleToGain, _PAPER),
    "gain-record": Candidate(LittleToGain, _RECORD),
    "gain-shared": Candidate(LittleToGain, FEATURE_SETS["record + shared"]),
    "gain-probes": Candidate(LittleToGain, FEATURE_SETS["record + probes"]),
    "gain-all": Candidate(LittleToGain, FEATURE_SETS["all but sup."]),
    "cap": Candidate(Cap, ()),
}
