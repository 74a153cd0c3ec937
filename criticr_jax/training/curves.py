"""Reads a training run's TensorBoard curves back. Importing this starts no JAX."""

from criticr_jax.data.locations import Location
from criticr_jax.data.storage import local_copy, sizes_in

CURVES = "tensorboard"


def read_curves(folder: Location) -> dict[str, list[tuple[int, float]]]:
    """Each curve's steps and values, without those that a resumed run made again."""
    from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

    if not sizes_in(folder):
        return {}
    with local_copy(folder) as local:
        events = EventAccumulator(str(local), size_guidance={SCALARS: 0}).Reload()
    return {
        name: [(event.step, event.value) for event in events.Scalars(name)]
        for name in events.Tags()[SCALARS]
    }
