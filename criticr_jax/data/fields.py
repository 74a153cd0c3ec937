"""The values in a row of a user's file."""

import ast
import dataclasses
import decimal
import json
import re
from typing import Any

from criticr_jax.data.errors import name_some

Row = dict[str, Any]

MAX_NESTING = 200
MAX_TEXT_CHARACTERS = 2**24

_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""")
_LISTED = re.compile(rf"{_QUOTED.pattern}|-?\d[\d.]*+")
_LIST_OF_TEXTS = re.compile(rf"\[\s*+(?:(?:{_QUOTED.pattern})[\s,]*+)*+\]")
_LIST = re.compile(rf"\[\s*+(?:(?:{_LISTED.pattern})[\s,]*+)*+\]")


@dataclasses.dataclass(frozen=True)
class Unclear:
    """A cell whose text is unknown, which is a fault only if its column is used."""

    why: str


class PointZero(str):
    """A cell such as 1999.0, which is how pandas writes a whole number in a column with gaps."""


def unknown_schema(row: Row, accepted: str) -> ValueError:
    return ValueError(f"unknown schema. Keys found: {name_some(row)}. Keys accepted: {accepted}")


def as_text(value: object, key: str, most: int = MAX_TEXT_CHARACTERS) -> str:
    """Ids and answers are often saved as numbers."""
    if isinstance(value, str):
        if len(value) > most:
            raise ValueError(f"{key} is longer than the limit of {most:,} characters. Shorten it")
        return value
    if isinstance(value, Unclear):
        raise ValueError(f"{key} {value.why}")
    if value is None:
        raise ValueError(f"{key} is missing. Fill it in, or remove the line")
    if type(value) not in (int, float, decimal.Decimal) or value != value:
        raise ValueError(f"{key} is {value!r:.60}. Make it a string")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def as_id(value: object, key: str) -> str:
    return value[:-2] if isinstance(value, PointZero) else as_text(value, key).strip()


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def as_list(value: object) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def as_items(value: object, *, of_numbers: bool = False) -> list[Any]:
    """A table's cell holds a list as JSON, or as Python or NumPy print one."""
    form = _LIST if of_numbers else _LIST_OF_TEXTS
    if isinstance(value, str) and form.fullmatch(value.strip()):
        return [_unquote(item) for item in _LISTED.findall(value)]
    return [item for item in as_list(value) if not is_empty(item)]


def _unquote(item: str) -> str:
    try:
        if item[0] == '"':
            item = json.loads(item, strict=False)
        elif item[0] == "'":
            item = ast.literal_eval(item)
        return item.encode().decode()
    except (SyntaxError, ValueError):
        raise ValueError(f"{item!r:.60} in a list cannot be read. Write the list as JSON") from None
