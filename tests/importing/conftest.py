import itertools
import json
import types

import pytest

import criticr_jax
from criticr_jax.data.trajectory_files import read_trajectories


@pytest.fixture
def convert(tmp_path):
    """Converts files, each given as its text or its JSON rows, and reads back the folder."""
    numbers = itertools.count()

    def write(contents):
        path = tmp_path / f"input{next(numbers)}"
        if isinstance(contents, list):
            contents = "".join(json.dumps(row) + "\n" for row in contents)
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return path

    def run(*files, questions=None, **settings):
        out = tmp_path / f"out{next(numbers)}"
        result = criticr_jax.convert(
            files=list(map(write, files)),
            questions=questions and write(questions),
            out=out,
            **settings,
        )
        return types.SimpleNamespace(
            out=out,
            result=result,
            runs=list(read_trajectories([out])),
            skipped=list(map(json.loads, (out / "skipped.jsonl").read_text().splitlines())),
        )

    return run
