"""Encodes a corpus into one .npy file, resumably and in flat memory."""

from pathlib import Path
from typing import Any

from criticr_jax.data.errors import CriticrError
from criticr_jax.data.folders import holds_work
from criticr_jax.data.hosts import Hosts
from criticr_jax.data.storage import remove, write_atomically
from criticr_jax.retrieval.indexing import build_index
from criticr_jax.retrieval.settings import EncodeConfig, IndexConfig
from criticr_jax.retrieval.shards import SHARD_DIRECTORY, VectorShards, write_header
from criticr_jax.retrieval.vector_file import FILE_NAME, VectorFile


def encode_corpus(config: EncodeConfig, hosts: Hosts) -> dict[str, Any]:
    """Works in an index folder beside the file, which is removed at the end."""
    work = config.out.with_name(f"{config.out.name}.shards")
    has_shard_files, has_single_file = ((work / n).exists() for n in (SHARD_DIRECTORY, FILE_NAME))
    if config.out.exists() and not has_shard_files:
        raise CriticrError(f"{config.out} already exists. Delete it, or choose another --out.")
    if has_single_file and hosts.count > 1:
        raise CriticrError(
            f"One process began {work}, and {hosts.count} cannot share its file. "
            "Resume with --process-count 1, or delete it to start again."
        )
    # Hosts cannot share one file, and an object store cannot write at an offset.
    uses_single_file = hosts.count == 1 and isinstance(work, Path) and not has_shard_files
    shard_type = VectorFile if uses_single_file else VectorShards
    try:
        index_config = IndexConfig.taken_from(config, out=work, kind="exact")
        shards = shard_type.of_index(work, build_index(index_config, hosts, shard_type))
    finally:
        if hosts.is_leader and not holds_work(work):
            remove(work)
    if isinstance(shards, VectorFile):
        shards.move_to(Path(str(config.out)))
    elif hosts.is_leader:
        with write_atomically(config.out) as stream:
            write_header(stream, (shards.rows, shards.dimensions), shards.storage)
            for span in shards.spans():
                stream.write(shards.read(span.start, span.stop).tobytes())
    if hosts.is_leader:
        remove(work)
    return {"rows": shards.rows, "dimensions": shards.dimensions}
