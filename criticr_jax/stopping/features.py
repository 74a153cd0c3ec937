"""The features' names, their families, and the source that computes each."""

from collections.abc import Collection, Iterable

from criticr_jax.stopping.relations import RELATIONS, SHARED, SIX
from criticr_jax.stopping.wording import ANSWER_FEATURES, QUESTION_FEATURES

UNSUPERVISED = (
    "max_int_iter_rbo_k",
    "max_int_iter_rbo_20",
    "think_sim",
    "topic_drift_rbo_20",
    "topic_drift_rbo_k",
    "topic_drift_sim",
    "nqc_score",
    "a_pair_ratio_score",
    "dense_qpp_score",
)
FAMILIES = {
    # The paper's 17, in its order.
    "unsupervised": UNSUPERVISED,
    "supervised": tuple(name for relation in SIX.values() for name in relation.outputs),
    "probe": ("prob", "diff_prob"),
    # Ours.
    "shared": tuple(SHARED["shared"].outputs),
    "agreement": ("probe_agreement", "probe_streak"),
    "critic": ("critic_accepted", "critic_rejections", "critic_score"),
    "progress": ("iteration", "top_score"),
    "question": QUESTION_FEATURES,
    "answer": ANSWER_FEATURES,
}
FEATURES = tuple(name for family in FAMILIES.values() for name in family)

LISTS, SIMILARITY, PROBES, RECORD = "lists", "similarity", "probes", "record"
SOURCES = {
    LISTS: tuple(name for name in UNSUPERVISED if not name.endswith("_sim")),
    SIMILARITY: ("think_sim", "topic_drift_sim"),
    PROBES: FAMILIES["probe"] + FAMILIES["agreement"] + ANSWER_FEATURES,
    RECORD: FAMILIES["critic"] + FAMILIES["progress"] + QUESTION_FEATURES,
    **{name: tuple(relation.outputs) for name, relation in RELATIONS.items()},
}


def features_in(families: Iterable[str]) -> tuple[str, ...]:
    wanted = {name for family in families for name in FAMILIES[family]}
    return tuple(name for name in FEATURES if name in wanted)


def sources_of(features: Collection[str]) -> list[str]:
    return [source for source, names in SOURCES.items() if not set(names).isdisjoint(features)]
