"""What commands show a person: logs on standard error, and results on standard output."""

import logging
import os
import re
import sys
from collections.abc import Mapping
from typing import IO, Any

import rich.box
import rich.console
import rich.table

from criticr_jax.data.progress import console as error_console
from criticr_jax.evaluation import tables
from criticr_jax.planning.tables import plan_notes, plan_tables
from criticr_jax.stopping.tables import stopper_notes, stopper_tables

# Passages are anyone's text, and must not steer the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        error_console.print(
            self.format(record), markup=False, highlight=False, emoji=False, soft_wrap=True
        )


def start_logging() -> None:
    logger = logging.getLogger("criticr_jax")
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [_AboveTheBar()], False
    # Libraries draw bars even for files that they already have.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.unraisablehook = _report_unless_echo


def _report_unless_echo(unraisable: Any) -> None:
    """After a failed checkpoint, each of Orbax's unfinished writes would print a traceback."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def explain(error: Exception) -> str:
    if isinstance(error, OSError):
        return (
            f"{error}. Check the path, its permissions and the free space, then repeat the command."
        )
    return str(error)


def show(command: str, result: Any, stream: IO[str]) -> None:
    console = rich.console.Console(file=stream, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 120
    if command == "search":
        for number, hits in enumerate(result, start=1):
            lines = [f"Query {number}"] if len(result) > 1 else []
            lines += [
                f"{hit['score']:.4f}  {hit['id']}  {' '.join(hit['contents'].split())}"
                for hit in hits
            ]
            console.print(_CONTROL_CHARACTERS.sub("", "\n".join(lines)), soft_wrap=True)
    elif command == "show":
        from criticr_jax.showing import lay_out

        for line in lay_out(result, lambda text: _CONTROL_CHARACTERS.sub("", text)):
            console.print(line)
    elif command in ("run", "demo"):
        _show_systems(console, result["systems"], [*result["notes"], result["verdict"]])
    elif command == "plan":
        _show_tables(console, plan_tables(result), plan_notes(result))
    elif command == "fit-stopper":
        _show_tables(console, stopper_tables(result), [*stopper_notes(result), result["verdict"]])
    elif command == "doctor":
        found = [list(finding.values()) for finding in result["checks"]]
        versions = ", ".join(map(" ".join, result["versions"].items()))
        table = tables.Table("", ["Check", "Status", ""], found)
        _show_tables(console, [table], [versions, f"Problems: {result['problems']}."])
    elif command == "eval":
        _show_systems(console, {"this run": result}, tables.caveats({"this run": result}))
    else:
        for name, value in result.items():
            is_nested = isinstance(value, dict) and any(isinstance(v, dict) for v in value.values())
            rows = {f"{name}.{key}": v for key, v in value.items()} if is_nested else {name: value}
            for label, row in rows.items():
                console.print(_CONTROL_CHARACTERS.sub("", f"{label}: {row}"), soft_wrap=True)


def _show_systems(
    console: rich.console.Console, systems: Mapping[str, Any], notes: list[str]
) -> None:
    has_cost = all(system.get("cost") for system in systems.values())
    shown = [*([tables.cost_table(systems)] if has_cost else []), tables.quality_table(systems)]
    _show_tables(console, shown, notes)


def _show_tables(
    console: rich.console.Console, shown: list[tables.Table], notes: list[str]
) -> None:
    for table in shown:
        drawn = rich.table.Table(*table.header, title=table.title, box=rich.box.SIMPLE_HEAD)
        drawn.columns[-1].overflow = "fold"
        for row in table.rows:
            drawn.add_row(*(_CONTROL_CHARACTERS.sub("", cell) for cell in row))
        console.print(drawn)
    for note in notes:
        console.print(note, soft_wrap=True)
