"""The error for faults that the user can mend."""

from collections.abc import Iterable


class CriticrError(Exception):
    """Its message names the cause and the remedy, so commands print it with no traceback."""


def name_some(names: Iterable[object], most: int = 8) -> str:
    """Lists names for a message, which should stay short however large the input is."""
    listed = [str(name)[:80] for name in names]
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return (", ".join(listed[:most]) or "none") + more
