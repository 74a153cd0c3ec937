"""AdamW with clipping, linear warm-up and linear decay."""

from typing import Any

import jax
import optax

from criticr_jax.training.settings import LoopSettings


def learning_rate(settings: LoopSettings, steps: int) -> optax.Schedule:
    peak, warmup = settings.learning_rate, int(settings.warmup_fraction * steps)
    rise, fall = (
        optax.linear_schedule(0, peak, warmup),
        optax.linear_schedule(peak, settings.final_rate, steps - warmup),
    )
    return optax.join_schedules([rise, fall], [warmup])


def make_optimizer(settings: LoopSettings, steps: int) -> optax.GradientTransformation:
    def decays(weights: Any) -> Any:
        # By name, since stacking the layers makes their biases matrices too.
        return jax.tree.map_with_path(
            lambda path, _: path[-1].key not in ("bias", "scale"), weights
        )

    return optax.chain(
        optax.clip_by_global_norm(settings.max_gradient_norm),
        optax.adamw(
            learning_rate(settings, steps), weight_decay=settings.weight_decay, mask=decays
        ),
    )
