"""Which of a file's columns play which role, whatever their letter case and punctuation."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from criticr_jax.data.fields import Row, is_empty, unknown_schema

_NOT_SPELLING = re.compile(r"[\W_]+")


class Schema:
    def __init__(
        self,
        roles: Mapping[str, str],
        required: Sequence[Collection[str]],
        accepted: str,
        chosen: Mapping[Any, Sequence[str]],
    ) -> None:
        """`roles` has each one's usual names, best first; `#` stands for any number, or none.

        A file needs one role from each of `required`, and all columns that the user has `chosen`.
        """
        self._roles, self._required = roles, required
        self._chosen = {role: names for role, names in chosen.items() if role in roles}
        named = ", ".join(name for names in self._chosen.values() for name in names)
        self.accepted = (
            f"{named}, as --columns says"
            if named
            else f"{accepted}. Name other columns with --columns"
        )
        self.find = functools.lru_cache(64)(self._find)

    def _find(self, keys: tuple[str, ...]) -> dict[str, list[str]] | None:
        """Each role's keys, or None if the file is of another kind."""
        spellings = {key: _spelling(key) for key in keys}
        found = {}
        for role, names in self._chosen.items():
            matches = [_matching(spellings, re.escape(_spelling(name)), name) for name in names]
            if not all(matches):
                return None
            found[role] = [own[0] for own in matches]
        for key in {key for own in found.values() for key in own}:
            del spellings[key]
        for role in self._roles.keys() - self._chosen.keys():
            for name in self._roles[role].split():
                numbered = name.endswith("#")
                if own := _matching(
                    spellings, _spelling(name.removesuffix("#")) + r"\d*" * numbered, name
                ):
                    found[role] = own if numbered else own[:1]
                    break
        return found if all(found.keys() & set(roles) for roles in self._required) else None

    def cells(self, row: Row) -> "Cells":
        if (found := self.find(tuple(row))) is None:
            raise unknown_schema(row, self.accepted)
        return Cells(row, found)


class Cells:
    """One row, by role."""

    def __init__(self, row: Row, found: Mapping[str, Sequence[str]]) -> None:
        self._row, self._found = row, found

    def __contains__(self, role: str) -> bool:
        return role in self._found

    def name(self, role: str) -> str:
        return self._found[role][0] if role in self._found else role

    def get(self, role: str) -> Any:
        return self._row[self._found[role][0]] if role in self._found else None

    def each(self, *roles: str) -> Iterable[Any]:
        values = (self._row[key] for role in roles for key in self._found.get(role, ()))
        return [value for value in values if not is_empty(value)]


def _spelling(name: str) -> str:
    return _NOT_SPELLING.sub("", name.casefold().replace("#", "number")) or name.strip()


def _matching(spellings: Mapping[str, str], pattern: str, exact: str) -> list[str]:
    keys = (key for key, spelling in spellings.items() if re.fullmatch(pattern, spelling))
    return sorted(keys, key=lambda key: (key != exact, key.casefold() != exact))
