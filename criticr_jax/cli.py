"""The `criticr` command: parses flags and a recipe, calls one function, and prints."""

import argparse
import contextlib
import json
import os
import sys
import types
import typing
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import pydantic.fields
import yaml

from criticr_jax.commands import COMMANDS
from criticr_jax.data.errors import CriticrError
from criticr_jax.garbage import collect_seldom
from criticr_jax.recipes import read_recipe

# With how many values each takes.
_POSITIONAL: dict[str, dict[str, Any]] = {
    "report": {"folder": None},
    "show": {"trajectories": None, "id": "?"},
    "convert": {"files": "+"},
}


def main(arguments: Sequence[str] | None = None) -> int:
    collect_seldom()
    arguments = sys.argv[1:] if arguments is None else arguments
    flags = vars(make_parser(only=arguments[:1]).parse_args(arguments))
    if flags.pop("version"):
        import importlib.metadata

        print(f"criticr {importlib.metadata.version('criticr_jax')}")
        return 0
    if shell := flags.pop("completion"):
        import shtab

        print(shtab.complete(_for_completion(), shell))
        return 0
    if flags["command"] is None:
        make_parser(only=[]).error("name a command. --help lists them")
    command, as_json, recipe = (flags.pop(name, None) for name in ("command", "json", "recipe"))
    from criticr_jax import terminal

    terminal.start_logging()
    # A reader such as `head` may close the pipe early.
    with contextlib.suppress(BrokenPipeError), _private_stdout() as stdout:
        try:
            settings = read_recipe(recipe, command) if recipe else {}
            result = COMMANDS[command].function(**settings | flags)
        except (CriticrError, OSError) as error:
            print(f"criticr {command}: {terminal.explain(error)}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            print("Interrupted. Repeat the command to resume.", file=sys.stderr)
            return 130
        if as_json:
            print(json.dumps(result, allow_nan=False), file=stdout)
        else:
            terminal.show(command, result, stdout)
        return int(command == "doctor" and result["problems"] > 0)
    return 0


def make_parser(only: Container[str] = COMMANDS) -> argparse.ArgumentParser:
    """Commands not in `only` get no flags, which take long to make."""
    parser = argparse.ArgumentParser(
        prog="criticr", description="Train a search agent's retriever from its own searches."
    )
    parser.add_argument("--version", action="store_true", help="Print the version.")
    parser.add_argument(
        "--completion",
        choices=("bash", "zsh", "fish", "tcsh"),
        help="Print that shell's script for completing commands and flags.",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in COMMANDS.items():
        summary = command.function.__doc__
        options = commands.add_parser(
            name,
            help=summary,
            description=summary,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        if name not in only:
            continue
        recipe_help = "A YAML file of settings. Flags override it."
        if name in ("run", "plan"):
            options.add_argument("recipe", nargs="?", help=recipe_help)
        else:
            options.add_argument("--recipe", metavar="FILE", help=recipe_help)
        options.add_argument("--json", action="store_true", help="Print the result as JSON.")
        required, optional = (
            options.add_argument_group(title) for title in ("required", "settings")
        )
        for setting, field in command.config.model_fields.items():
            if setting in _POSITIONAL.get(name, {}):
                options.add_argument(
                    setting, nargs=_POSITIONAL[name][setting], help=field.description
                )
            else:
                group = required if field.is_required() else optional
                group.add_argument(f"--{setting.replace('_', '-')}", **_flag(field))
    return parser


def _for_completion() -> argparse.ArgumentParser:
    import shtab

    parser = make_parser()
    (commands,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    for action in (action for options in commands.choices.values() for action in options._actions):
        if "|" in (metavar := str(action.metavar)):
            action.choices = metavar.split("|")
        elif action.nargs != 0 and metavar not in ("N", "YAML"):
            action.complete = shtab.FILE  # type: ignore[attr-defined]
    return parser


def _flag(field: pydantic.fields.FieldInfo) -> dict[str, Any]:
    """Flags stay text; the config converts and checks them as it does YAML."""
    help_text = field.description or ""
    if not field.is_required() and field.default not in (None, [], {}):
        help_text += f" Default: {field.default}"
    flag: dict[str, Any] = {"help": help_text.replace("%", "%%")}
    kinds = set(_kinds(field.annotation))
    if bool in kinds:
        return flag | {"action": argparse.BooleanOptionalAction}
    flag["metavar"] = "PATH" if Path in kinds else "N" if kinds & {int, float} else "TEXT"
    if choices := [kind for kind in _kinds(field.annotation) if isinstance(kind, str)]:
        flag["metavar"] = "|".join(choices)
    if dict in kinds:
        return flag | {"type": _parse_mapping, "metavar": "YAML"}
    return flag | ({"nargs": "+", "action": "extend"} if list in kinds else {})


def _kinds(annotation: Any) -> Iterator[Any]:
    origin = typing.get_origin(annotation)
    yield origin or annotation
    if origin in (typing.Union, types.UnionType, typing.Annotated, typing.Literal, list):
        for argument in typing.get_args(annotation)[: 1 if origin is typing.Annotated else None]:
            yield from _kinds(argument)


def _parse_mapping(text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise argparse.ArgumentTypeError(f"write it like '{{name: value}}' ({error})") from None


@contextlib.contextmanager
def _private_stdout() -> Iterator[IO[str]]:
    """vLLM and others log to standard output, which must hold the result alone."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", encoding="utf-8") as stdout:
        os.dup2(2, 1)
        try:
            yield stdout
        finally:
            sys.stdout.flush()
            os.dup2(stdout.fileno(), 1)
