"""The keys under which a checkpoint stores the training state and NNX attributes."""

from typing import Any

import jax

_STORED_KEYS = {
    # The training state.
    "weights": "weights",
    "optimizer": "optimizer",
    # Heads.
    "encoder": "encoder",
    "dense": "dense",
    "linear": "linear",
    "pooler": "pooler",
    "output": "output",
    # The encoder.
    "words": "words",
    "positions": "positions",
    "types": "types",
    "norm": "norm",
    "layers": "layers",
    # Its layers.
    "attention_in": "attention_in",
    "attention_out": "attention_out",
    "attention_norm": "attention_norm",
    "query_norm": "query_norm",
    "key_norm": "key_norm",
    "mlp_in": "mlp_in",
    "mlp_out": "mlp_out",
    "mlp_norm": "mlp_norm",
    # Parameters.
    "kernel": "kernel",
    "bias": "bias",
    "scale": "scale",
}
"""From Python name to key in format version 1. A rename changes only the left side."""


def serialize_state(state: Any) -> Any:
    """Returns the pytree with stored keys in every dict, those in the optimizer's state too."""

    def rename_keys(node: Any) -> Any:
        if not _is_dict(node):
            return node
        return {_get_stored_key(name): serialize_state(child) for name, child in node.items()}

    return jax.tree.map(rename_keys, state, is_leaf=_is_dict)


def deserialize_state(stored: Any, template: Any) -> Any:
    """Returns the arrays of `stored` under the Python names that `template` has."""

    def rename_keys(template_node: Any, stored_node: Any) -> Any:
        if not _is_dict(template_node):
            return stored_node
        return {
            name: deserialize_state(stored_node[_get_stored_key(name)], child)
            for name, child in template_node.items()
        }

    return jax.tree.map(rename_keys, template, stored, is_leaf=_is_dict)


def _get_stored_key(name: str | int) -> str | int:
    # An nnx.List's items have integer keys.
    if isinstance(name, int):
        return name
    if name not in _STORED_KEYS:
        raise KeyError(f"The attribute {name!r} has no checkpoint key. Add it to {__name__}.")
    return _STORED_KEYS[name]


def _is_dict(node: Any) -> bool:
    return isinstance(node, dict)
