"""Streams a corpus from whatever holds it: records, a benchmark's paragraphs, or documents."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from criticr_jax.data import paragraphs
from criticr_jax.data.errors import CriticrError, name_some
from criticr_jax.data.fields import Row, unknown_schema
from criticr_jax.data.fingerprints import fingerprint_file, fingerprint_values
from criticr_jax.data.formats import documents
from criticr_jax.data.formats.opening import (
    DATA_SUFFIXES,
    is_content,
    is_json_lines,
    is_prepared,
    read_batches,
)
from criticr_jax.data.formats.schemas import Schema
from criticr_jax.data.formats.sources import Source
from criticr_jax.data.locations import Location
from criticr_jax.data.passages import ROLES, Passage, has_title, join_title, parse_passage
from criticr_jax.data.repeats import refusing_repeats
from criticr_jax.data.rows import Batch, Parsed, Place, parse_batches
from criticr_jax.data.settings import CorpusFiles
from criticr_jax.data.storage import open_file
from criticr_jax.data.unpacking import format_suffix

logger = logging.getLogger(__name__)

_ACCEPTED = "id with contents, or with text and a title; or a benchmark's context or paragraphs"


def read_corpus(files: CorpusFiles) -> Iterator[Passage]:
    """An empty corpus, or a repeated id, raises at the end of the stream."""
    read = functools.partial(read_parts, files)
    return refusing_repeats(read, "Give each passage its own id", key="id")


def fingerprint_corpus(files: CorpusFiles) -> str:
    sources = list(map(Source.of, files.corpus))
    if not all(source.is_file and not _is_document(source) for source in sources):
        return fingerprint_values((p.id, p.contents) for p in read_corpus(files))
    digests = [fingerprint_file(source.path) for source in sources]
    columns = {role: names for role, names in files.columns.items() if role in ROLES}
    options = [columns, files.corpus_encoding, *(source.part for source in sources)]
    return fingerprint_values([digests, options]) if digests[1:] or any(options) else digests[0]


def notes_on_left_out(files: CorpusFiles) -> Iterator[str]:
    for source in map(_within_beir, map(Source.of, files.corpus)):
        if source.is_file or not _is_document(source):
            continue
        if others := [
            n for n in source.files() if not documents.has_document_name(source.path / n)
        ]:
            yield (
                f"{len(others):,} of the files in {source} are left out, being neither text nor "
                f"Markdown: {name_some(others)}."
            )


def read_parts(
    files: CorpusFiles, open_stored: Callable[[Location], IO[bytes]] = open_file
) -> Iterator[Parsed[Passage]]:
    schema = Schema(
        ROLES | paragraphs.ROLES, [["text", "paragraphs", "metadata"]], _ACCEPTED, files.columns
    )
    seen_paragraphs: set[str] = set()

    def parse(prefix: str, row: Row, count: int) -> Iterator[Passage]:
        if "text" in (cells := schema.cells(row)):
            if count == 1 and "passage_id" not in cells:
                logger.info("The corpus has no id column, so its passages are numbered from 1.")
            if not (passage := parse_passage(cells, f"{prefix}{count}")).id:
                raise ValueError(f"{cells.name('passage_id')} is empty. Give the passage an id")
            yield passage
            return
        if not (carried := paragraphs.paragraphs_of(cells)):
            raise unknown_schema(row, schema.accepted)
        for passage, _ in carried:
            if passage.id not in seen_paragraphs:
                seen_paragraphs.add(passage.id)
                yield passage

    for given in files.corpus:
        source, is_empty = _within_beir(Source.of(given)), True
        prefix = f"{source.path.name}/" * (len(files.corpus) > 1)
        if _is_document(source):
            parts = _cut(source, prefix, files)
        else:
            parts = parse_batches(
                read_batches(
                    source, schema, files.corpus_encoding, "--corpus-encoding", open_stored
                ),
                functools.partial(parse, prefix),
                skip_bad_lines=files.skip_bad_lines,
                parse_at_once=functools.partial(_parse_at_once, schema),
            )
        for part in parts:
            is_empty &= not part.records
            yield part
        if is_empty and not seen_paragraphs:
            raise CriticrError(f"The corpus {given} is empty. Give one that holds passages.")


def _parse_at_once(schema: Schema, batch: Batch) -> Sequence[Passage] | None:
    """Five times as fast, for rows that are all alike and need nothing mended."""
    try:
        if batch.plain_columns is None or (first := batch.to_row(batch.raws[0])) is None:
            return None
        cells = schema.cells(first)
        roles = ["passage_id", "text", *["title"] * has_title(cells)]
        if not all(role in cells for role in roles):
            return None
        ids, texts, *titles = batch.plain_columns(batch.raws, first, list(map(cells.name, roles)))
    except ValueError:
        return None
    if not all(ids := list(map(str.strip, ids))) or any(map(str.isspace, *titles or [[]])):
        return None
    return list(map(Passage, ids, map(join_title, *titles, texts) if titles else texts))


def _within_beir(source: Source) -> Source:
    if source.catalog is None and not source.is_file and (source.path / "qrels").is_dir():
        return Source.of(source.path / "corpus.jsonl")
    return source


def _is_document(source: Source) -> bool:
    """Or a folder of them. A download's shards come with a README, which is no document."""
    if source.is_file:
        return documents.has_document_name(source.path) and not is_json_lines(source.path)
    if is_prepared(source):
        return False
    names = source.files()
    if not any(format_suffix(source.path / name) in DATA_SUFFIXES for name in names):
        return True
    return any(is_content(n) and documents.has_document_name(source.path / n) for n in names)


def _cut(source: Source, prefix: str, files: CorpusFiles) -> Iterator[Parsed[Passage]]:
    if source.is_file:
        paths = {source.path.name: source.path}
    else:
        names = [n for n in source.files() if documents.has_document_name(source.path / n)]
        paths = {prefix + name: source.path / name for name in names}
    if not paths:
        raise CriticrError(
            f"{source} holds no files that end in {name_some(documents.SUFFIXES)}. "
            "Save the documents as text or Markdown."
        )
    for name, path in paths.items():
        cut = documents.cut_document(path, name, files.passage_characters, files.corpus_encoding)
        passages = [Passage(id_, join_title(title, text)) for id_, title, text in cut]
        yield Parsed(Place(str(path), "passage"), range(1, len(passages) + 1), passages)
