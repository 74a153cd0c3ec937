"""Writes an embedder as a sentence-transformers folder, in the layout that old readers know."""

import shutil
from pathlib import Path

import numpy as np

from criticr_jax.data.folders import read_json, write_json
from criticr_jax.models.description import POOLING_FLAGS
from criticr_jax.models.embedder import Embedder
from criticr_jax.models.heads import Dense
from criticr_jax.models.hub import has_own_code
from criticr_jax.models.prompts import FRAME_KEY
from criticr_jax.models.tokens import TOKENIZER_FILES, read_tokenizer_config
from criticr_jax.models.weights import StoredEncoder, write_tensors

WHOLE_MODEL = "config.json"
"""No loader opens a folder without this, so it is written last."""


def save_embedder(embedder: Embedder, out: Path, instruction: str | None = None) -> None:
    """The saved model gives unit vectors, since training compares by cosine.

    Its query prompt holds `instruction`, if the model takes instructions.
    """
    description, model = embedder.description, embedder.model
    source = description.transformer
    write_tensors(out, StoredEncoder(source).with_weights_of(model.encoder))
    code = [path.name for path in source.glob("*.py")] if has_own_code(source) else []
    for name in (*TOKENIZER_FILES, *code):
        if (source / name).exists():
            shutil.copyfile(source / name, out / name)
    config = read_json(source / "config.json")
    config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    modules = {"": "Transformer", "1_Pooling": "Pooling"}
    for dense in model.dense:
        name = f"{len(modules)}_Dense"
        _save_dense(dense, out / name)
        modules[name] = "Dense"
    modules[f"{len(modules)}_Normalize"] = "Normalize"
    files = {
        "config.json": config,
        "tokenizer_config.json": read_tokenizer_config(source)
        | {"model_max_length": description.max_length},
        "sentence_bert_config.json": {
            "max_seq_length": description.max_length,
            "do_lower_case": description.lower_case,
        },
        "config_sentence_transformers.json": {
            "prompts": {
                "query": embedder.query_prompt(instruction),
                "document": description.passage_prompt,
            },
            **({FRAME_KEY: description.instruction_frame} if description.instruction_frame else {}),
            "default_prompt_name": None,
            "similarity_fn_name": "cosine",
        },
        "1_Pooling/config.json": {
            "word_embedding_dimension": model.encoder.config.width,
            **{flag: mode == description.pooling for mode, flag in POOLING_FLAGS.items()},
            "include_prompt": description.include_prompt,
        },
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (path, kind) in enumerate(modules.items())
        ],
    }
    for name, contents in files.items():
        write_json(out / name, contents)


def _save_dense(dense: Dense, out: Path) -> None:
    kernel, bias = np.asarray(dense.linear.kernel[...]), dense.linear.bias
    biases = {} if bias is None else {"linear.bias": np.asarray(bias[...])}
    write_tensors(out, {"linear.weight": kernel.T, **biases})
    torch_module = "linear" if dense.activation == "Identity" else "activation"
    config = {
        "in_features": kernel.shape[0],
        "out_features": kernel.shape[1],
        "bias": bias is not None,
        "activation_function": f"torch.nn.modules.{torch_module}.{dense.activation}",
    }
    write_json(out / "config.json", config)
