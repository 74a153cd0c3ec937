"""Recipes: YAML files of settings. One serves each stage of a job."""

from pathlib import Path
from typing import Any

import yaml

from criticr_jax.commands import COMMANDS
from criticr_jax.configs import AskConfig, FitStopperConfig, RecipeSettings, RunConfig
from criticr_jax.data.errors import CriticrError
from criticr_jax.data.locations import require_file


def read_recipe(path: Path | str, command: str) -> dict[str, Any]:
    """The keywords for that command's function or for `Agent`, without those of other stages."""
    config = AskConfig if command == "Agent" else COMMANDS[command.replace("_", "-")].config
    shared = dict(RunConfig.model_fields)
    # run would seem to obey these, and does not.
    if not issubclass(config, RecipeSettings):
        shared |= AskConfig.model_fields | FitStopperConfig.model_fields
    for_others = shared.keys() - config.model_fields.keys()
    return {name: value for name, value in _read(Path(path)).items() if name not in for_others}


def _read(path: Path, *extended_by: Path) -> dict[str, Any]:
    require_file(path)
    if path.resolve() in extended_by:
        raise CriticrError(f"{path} extends itself. Remove an `extends` line.")
    try:
        with path.open("rb") as stream:
            recipe = yaml.safe_load(stream) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise CriticrError(f"{path} is not valid YAML: {error}\nMend that line.") from None
    if not isinstance(recipe, dict):
        raise CriticrError(f"{path} is not a recipe. Write one `setting: value` on each line.")
    settings = {str(setting).replace("-", "_"): value for setting, value in recipe.items()}
    if (base := settings.pop("extends", None)) is None:
        return settings
    return _read(path.parent / str(base), path.resolve(), *extended_by) | settings
