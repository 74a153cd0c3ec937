"""What a sentence-transformers folder says about how texts become vectors."""

import dataclasses
import typing
from pathlib import Path
from typing import Any, NamedTuple

from criticr_jax.data.errors import CriticrError, name_some
from criticr_jax.data.folders import read_json
from criticr_jax.models.architectures import read_architecture
from criticr_jax.models.encoder_config import EncoderConfig
from criticr_jax.models.heads import DENSE_ACTIVATIONS
from criticr_jax.models.prompts import read_prompts
from criticr_jax.models.settings import ModelSettings, Pooling
from criticr_jax.models.tokens import read_tokenizer_config

# How folders named each mode before sentence-transformers 5.4.
POOLING_FLAGS: dict[Pooling, str] = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "max": "pooling_mode_max_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


class DenseModule(NamedTuple):
    folder: Path
    activation: str
    outputs: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description:
    transformer: Path
    encoder: EncoderConfig
    dense: tuple[DenseModule, ...]
    pooling: Pooling
    include_prompt: bool
    normalize: bool
    query_prompt: str
    passage_prompt: str
    instruction_frame: tuple[str, ...]
    """The parts of a query prompt that an instruction joins. Empty if the model takes none."""
    max_length: int
    lower_case: bool

    @property
    def dimensions(self) -> int:
        return self.dense[-1].outputs if self.dense else self.encoder.width


def describe(folder: Path, settings: ModelSettings) -> Description:
    """Reads the JSON files of either layout, or of a plain Hugging Face one. Settings win."""
    modules = _read_modules(folder)
    transformer = modules["Transformer"][0]
    _, encoder_config = read_architecture(transformer)
    pooling_config = read_json(modules["Pooling"][0] / "config.json") if modules["Pooling"] else {}
    text_config = _read_optional(transformer / "sentence_bert_config.json")
    model_config = _read_optional(folder / "config_sentence_transformers.json")
    prompts = read_prompts(model_config, settings)
    if "message" in (text_config.get("modality_config") or ()):
        raise CriticrError(
            f"{transformer}/sentence_bert_config.json puts texts through a chat template, "
            "which is not supported. Use a model that takes plain text."
        )
    similarity = model_config.get("similarity_fn_name") or "cosine"
    if similarity not in ("cosine", "dot") and not modules["Normalize"]:
        raise CriticrError(f"{folder} compares vectors by {similarity}. Use a cosine or dot model.")
    if (settings.max_length or 0) > encoder_config.positions:
        raise CriticrError(
            f"max_length is {settings.max_length}, but {settings.model} has only "
            f"{encoder_config.positions} positions. Lower it."
        )
    stored_limit = (
        text_config.get("max_seq_length")
        or read_tokenizer_config(transformer).get("model_max_length")
        or encoder_config.positions
    )
    return Description(
        transformer=transformer,
        encoder=encoder_config,
        dense=_choose_head(folder, tuple(map(_read_dense, modules["Dense"])), settings),
        pooling=settings.pooling or _read_pooling(pooling_config, settings.model),
        include_prompt=pooling_config.get("include_prompt", True),
        normalize=bool(modules["Normalize"]) or similarity == "cosine",
        query_prompt=prompts.query,
        passage_prompt=prompts.passage,
        instruction_frame=prompts.instruction_frame,
        max_length=settings.max_length or min(stored_limit, encoder_config.positions),
        lower_case=text_config.get("do_lower_case", False),
    )


def _read_modules(folder: Path) -> dict[str, list[Path]]:
    modules: dict[str, list[Path]] = {
        "Transformer": [],
        "Pooling": [],
        "Dense": [],
        "Normalize": [],
    }
    path = folder / "modules.json"
    if not path.exists():
        return modules | {"Transformer": [folder]}
    kinds = []
    for module in read_json(path):
        package, _, kind = module["type"].rpartition(".")
        if kind not in modules or not package.startswith("sentence_transformers"):
            raise CriticrError(
                f"{path}: the module {module['type']} is not supported. "
                f"Use a model made of {name_some(modules)}."
            )
        if ".." in Path(module["path"]).parts or Path(module["path"]).is_absolute():
            raise CriticrError(f"{path}: {module['path']} lies outside the model. Move it inside.")
        kinds.append(kind)
        modules[kind].append(folder / module["path"])
    in_order = kinds == sorted(kinds, key=list(modules).index)
    if not in_order or len(modules["Transformer"]) != 1 or len(modules["Pooling"]) > 1:
        raise CriticrError(
            f"{path}: the order {name_some(kinds)} is not supported. "
            f"Use a model ordered {name_some(modules)}."
        )
    return modules


def _read_pooling(config: dict[str, Any], model: str) -> Pooling:
    stated = config.get("pooling_mode") or [
        mode for mode, flag in POOLING_FLAGS.items() if config.get(flag)
    ]
    modes = [stated] if isinstance(stated, str) else stated
    if len(modes) != 1 or modes[0] not in POOLING_FLAGS:
        cause = f"pools by {name_some(modes)}" if modes else "does not say how it pools tokens"
        raise CriticrError(f"{model} {cause}. Set --pooling to one of: {name_some(POOLING_FLAGS)}.")
    return typing.cast(Pooling, modes[0])


def _choose_head(
    folder: Path, listed: tuple[DenseModule, ...], settings: ModelSettings
) -> tuple[DenseModule, ...]:
    """modules.json lists one head, and the others lie beside it, named for their widths."""
    width, own = settings.head_width, {module.outputs for module in listed[-1:]}
    if width is None or width in own:
        return listed
    names = [path.parent.name for path in folder.glob("2_Dense_*/config.json")]
    others = {int(end) for name in names if (end := name.removeprefix("2_Dense_")).isdecimal()}
    if width not in others:
        widths = name_some(sorted(own | others), most=16)
        raise CriticrError(
            f"{settings.model} has no Dense head of width {width} (2_Dense_{width}). "
            f"Leave out --head-width, or give one of its widths: {widths}."
        )
    return (_read_dense(folder / f"2_Dense_{width}"),)


def _read_dense(folder: Path) -> DenseModule:
    config = read_json(folder / "config.json")
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in DENSE_ACTIVATIONS or config.get("use_residual"):
        feature = "use_residual" if config.get("use_residual") else f"the activation {activation}"
        raise CriticrError(
            f"{folder}/config.json: {feature} is not supported. "
            f"Use a plain Dense module with one of: {name_some(DENSE_ACTIVATIONS)}."
        )
    if "out_features" not in config:
        raise CriticrError(f"{folder}/config.json lacks 'out_features'. Save the model again.")
    return DenseModule(folder, activation, config["out_features"])


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
