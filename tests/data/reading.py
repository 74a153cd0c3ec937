"""The readers, with their settings as keywords."""

from criticr_jax.data import corpus, question_files
from criticr_jax.data.settings import CorpusFiles, InputSettings


def read_corpus(sources, **settings):
    return list(corpus.read_corpus(CorpusFiles(corpus=sources, **settings)))


def read_questions(paths, need_answers=True, **settings):
    return question_files.read_questions(
        paths, InputSettings(**settings), need_answers=need_answers
    )
