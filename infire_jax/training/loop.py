"""The steps of a run: Adam, with gradients clipped, and a rate that rises and then falls to zero."""

import dataclasses
import logging
import math
from collections.abc import Callable

import jax
import numpy as np
import optax  # type: ignore[import-untyped]
from jaxtyping import Array

from infire_jax.errors import ConfigError
from infire_jax.progress import progress
from infire_jax.training.checkpoints import State
from infire_jax.training.data import Data
from infire_jax.training.examples import Row
from infire_jax.training.objective import Objective
from infire_jax.training.options import TrainingOptions

logger = logging.getLogger("infire_jax")

WARM_UP_SHARE = 0.1
MOST_NORM = 1.0  # of a step's gradient


def train(
    objective: Objective, data: Data, options: TrainingOptions, state: State, save: Callable[[State], None]
) -> State:
    """Train from `state` to the last step. Ctrl-C saves the steps that are done."""
    steps = options.steps_for(len(data.trained))

    def measured(state: State) -> State:
        if not data.held_out:
            return state
        loss = _finite(objective.loss(state.factors, data.held_out), state.step)
        logger.info("step %d of %d: held-out loss %.4f", state.step, steps, loss)
        return dataclasses.replace(state, held_out_losses=(*state.held_out_losses, (state.step, loss)))

    state = state if state.step else measured(state)
    try:
        with progress("training", steps - state.step, "step") as bar:
            while state.step < steps:
                rows = data.batch(state.step, options.batch_size, options.seed)
                after = advance(
                    objective, state, rows, options.learning_rate * share_of_rate(state.step, steps)
                )
                due = after.step % options.checkpoint_every == 0 or after.step == steps
                state = measured(after) if due else after
                if due:
                    save(state)
                bar.set_postfix(loss=f"{state.losses[-1]:.3f}", refresh=False)
                bar.update()
    except KeyboardInterrupt:
        save(state)
        without = ", without --overwrite," * options.overwrite
        logger.info("stopped after step %d of %d; the same command%s resumes", state.step, steps, without)
        raise
    return state


def share_of_rate(step: int, steps: int) -> float:
    """A step's share of the learning rate: linear both ways, and zero at neither the first nor the last."""
    rising = math.ceil(WARM_UP_SHARE * steps)
    return min((step + 1) / rising, (steps - step) / (steps - rising + 1))


def advance(objective: Objective, state: State, rows: list[Row], rate: float) -> State:
    loss, gradient = objective.loss_and_gradient(state.factors, rows)
    moments = optax.ScaleByAdamState(np.int32(state.step), state.first_moment, state.second_moment)
    factors, moments = jax.device_get(_update(state.factors, gradient, moments, np.float32(rate)))
    _finite(loss + float(np.abs(factors).max()), state.step + 1)
    return State(factors, moments.mu, moments.nu, (*state.losses, loss), state.held_out_losses)


@jax.jit
def _update(
    factors: Array, gradient: Array, moments: optax.ScaleByAdamState, rate: Array
) -> tuple[Array, optax.ScaleByAdamState]:
    clipped, _ = optax.clip_by_global_norm(MOST_NORM).update(gradient, optax.EmptyState())
    direction, moments = optax.scale_by_adam().update(clipped, moments)
    return factors - rate * direction, moments


def _finite(value: float, step: int) -> float:
    if not math.isfinite(value):
        raise ConfigError(
            f"the loss or the adapter is no longer finite at step {step}; lower the learning rate"
        )
    return value
