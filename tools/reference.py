"""Writes what follows from the commands' configs: the settings' page, and the package's stub.

Run it after changing a setting. A test fails while either file is out of date.
"""

import collections
import collections.abc
import textwrap
import types
import typing
from pathlib import Path

import pydantic.fields

import criticr_jax
from criticr_jax.commands import COMMANDS

ROOT = Path(__file__).parent.parent

_PAGE = """\
# Settings

Each setting is a flag (`--batch-size 64`), a key in a YAML recipe and a keyword in Python
(`batch_size=64`). One that is on or off has a `--no-` flag too. `criticr COMMAND --help` lists one
command's, and `plan` takes all of `run`'s. `tools/reference.py` writes this page.
"""
_STUB = """\
# tools/reference.py writes this file. It takes whatever the configs can convert.
# fmt: off
# ruff: noqa
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from criticr_jax.asking import Agent as Agent
from criticr_jax.data.errors import CriticrError as CriticrError
from criticr_jax.recipes import read_recipe as read_recipe
from criticr_jax.retrieval.index import Index as Index

type _Path = str | os.PathLike[str]
"""


def settings_page() -> str:
    users = collections.defaultdict(list)
    for command in COMMANDS:
        for name, field in COMMANDS[command].config.model_fields.items():
            if command != "plan" or name.startswith("assume"):
                users[name, _default(field), " ".join(field.description.split())].append(command)
    groups = collections.defaultdict(list)
    for setting, commands in users.items():
        groups[tuple(command for command in COMMANDS if command in commands)].append(setting)
    order, page = list(COMMANDS), [_PAGE]
    for commands in sorted(groups, key=lambda own: (-len(own), list(map(order.index, own)))):
        rows = (
            f"| `{name}` | {default} | {text} |".replace("<", "&lt;")
            for name, default, text in groups[commands]
        )
        table = "\n".join(["| Setting | Default | |", "|---|---|---|", *rows])
        page.append(f"## {', '.join(commands)}\n\n{table}\n")
    return "\n".join(page)


def stub() -> str:
    functions = [_STUB]
    for name, command in COMMANDS.items():
        keywords = (
            f"{setting}: {_hint(setting, field.annotation)}{' = ...' * (not field.is_required())}"
            for setting, field in command.config.model_fields.items()
        )
        joined = ", ".join(keyword.replace(" ", "\0") for keyword in keywords)
        lines = textwrap.wrap(f"*, {joined}", 96, break_long_words=False, break_on_hyphens=False)
        body = textwrap.indent("\n".join(lines).replace("\0", " "), "    ")
        result = "list[list[dict[str, Any]]]" if name == "search" else "dict[str, Any]"
        function = getattr(criticr_jax, name.replace("-", "_"))
        functions.append(
            f'def {function.__name__}(\n{body}\n) -> {result}:\n    """{function.__doc__}"""\n'
        )
    return "\n".join(functions)


def _default(field: pydantic.fields.FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "" if field.default in (None, "", [], {}) else f"`{field.default}`"


def _hint(name: str, kind: typing.Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        return _hint(name, arguments[0])
    if origin in (typing.Union, types.UnionType):
        return " | ".join(dict.fromkeys(_hint(name, argument) for argument in arguments))
    if origin is list:
        return f"{(item := _hint(name, arguments[0]))} | Sequence[{item}]"
    if origin is typing.Literal:
        return f"Literal{list(arguments)}"
    if kind is Path or (kind is str and name in ("model", "encoder")):
        return "_Path"
    known = {dict: "Mapping[str, Any]", collections.abc.Callable: "Callable[..., bool]"}
    return known.get(origin) or ("None" if kind is type(None) else kind.__name__)


FILES = {ROOT / "docs/settings.md": settings_page, ROOT / "criticr_jax/__init__.pyi": stub}

if __name__ == "__main__":
    for path, write in FILES.items():
        path.write_text(write(), "utf-8")
