"""The training loop, for any Keras backend. It checkpoints between epochs and resumes exactly."""

import math
import time
import zipfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from tqdm import tqdm

from wastebench import LabelledImages, Run, TrainingImages, WastebenchError, format_seconds, gpus, replacing

from .cpu_workarounds import pad_step
from .determinism import enable_jax_determinism

Batch = tuple[np.ndarray, np.ndarray]
STEPS_BEFORE_ESTIMATE = 4
# Checkpoint bytes per second of training. Without a limit, saving a large network could take longer than an epoch.
CHECKPOINT_BYTES_PER_SECOND = 5e6


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int
    learning_rate: float
    optimizer: str = "adam"
    keep: str = "last"  # or "best": the epoch with the best validation accuracy
    first_epoch: int = 1
    anneal: bool = False  # linear warm-up for 5% of the steps, then cosine decay to zero


def reset_random_state(seed: int) -> None:
    """Call before building a network, so that `seed` determines its initial weights and its training."""
    if gpus() and keras.backend.backend() == "jax":  # read once, when JAX first computes
        enable_jax_determinism()
    keras.utils.clear_session()
    keras.utils.set_random_seed(seed)
    if gpus() and keras.backend.backend() == "tensorflow":  # a CPU is deterministic, and this disables XLA
        import tensorflow as tf

        tf.config.experimental.enable_op_determinism()


def train_on_images(
    network: keras.Model, train: TrainingImages, val: LabelledImages, schedule: Schedule, run: Run
) -> None:
    size = tuple(network.input_shape[1:3])
    with fuse_layers(network):
        train_network(
            network,
            lambda epoch: train.epoch(epoch).labelled_batches(size, schedule.batch_size),
            len(train),
            lambda: val.labelled_batches(size, schedule.batch_size),
            schedule,
            run,
        )


def is_tensorflow_on_cpu() -> bool:
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return not tf.config.list_physical_devices("GPU")


def fuse_layers(network: keras.Model) -> AbstractContextManager[None]:
    if not is_tensorflow_on_cpu():
        return nullcontext()
    from .cpu_kernels import fuse_batch_norm

    return fuse_batch_norm(network)


def train_network(
    network: keras.Model,
    get_batches: Callable[[int], Iterable[Batch]],
    sample_count: int,
    get_validation_batches: Callable[[], Iterable[Batch]],
    schedule: Schedule,
    run: Run,
    jit_compile: bool | str = "auto",
    loss_function: Any = "sparse_categorical_crossentropy",
) -> None:
    """Trains `network`, which must end in a softmax. `get_batches(epoch)` yields `sample_count` samples in total.

    Without validation batches, the last epoch's weights are kept.
    """
    steps_per_epoch = math.ceil(sample_count / schedule.batch_size)
    optimizer = _create_optimizer(schedule, schedule.epochs * steps_per_epoch)
    network.compile(optimizer, loss_function, metrics=["accuracy"], jit_compile=jit_compile)
    optimizer.build(network.trainable_variables)
    train_step, validation_step = network.train_on_batch, network.test_on_batch
    if is_tensorflow_on_cpu():
        train_step, validation_step = pad_step(train_step), pad_step(validation_step)
    state = [*network.variables, *optimizer.variables]
    file = run.checkpoints / f"from-epoch-{schedule.first_epoch}.npz"
    checkpoint = _restore_checkpoint(file, state)
    completed_epoch, best_accuracy, best_weights = checkpoint or (schedule.first_epoch - 1, -1.0, [])
    if completed_epoch >= schedule.first_epoch:
        run.note(f"Resuming after epoch {completed_epoch}")
    last_epoch = schedule.first_epoch + schedule.epochs - 1
    checkpoint_interval = sum(4 * np.prod(variable.shape) for variable in state) / CHECKPOINT_BYTES_PER_SECOND
    last_save_time = time.perf_counter()
    remaining_steps = (last_epoch - completed_epoch) * steps_per_epoch
    with tqdm(desc="Training", total=remaining_steps, unit="step", leave=False, disable=None, delay=1) as bar:
        on_step = _create_step_callback(bar, remaining_steps, run)
        for epoch in range(completed_epoch + 1, last_epoch + 1):
            metrics = _run_epoch(train_step, get_batches(epoch), on_step)
            if not np.isfinite(loss := metrics["loss"]):
                raise WastebenchError(f"the loss is {loss} in epoch {epoch}. Try a lower --param learning_rate.")
            validation = _run_epoch(validation_step, get_validation_batches())
            if schedule.keep == "best" and validation and validation["accuracy"] > best_accuracy:
                best_accuracy, best_weights = validation["accuracy"], network.get_weights()
            run.log_epoch(epoch, **metrics, **{f"val_{name}": value for name, value in validation.items()})
            if epoch == last_epoch or time.perf_counter() - last_save_time >= checkpoint_interval:
                values = (variable.numpy() for variable in state)
                with replacing(file) as temporary_file:
                    np.savez(temporary_file, [epoch, best_accuracy], *values, *best_weights)
                last_save_time = time.perf_counter()
    if best_weights:
        network.set_weights(best_weights)


def _create_optimizer(schedule: Schedule, step_count: int) -> keras.Optimizer:
    rate, warmup_steps = schedule.learning_rate, step_count // 20
    if schedule.anneal:
        rate = keras.optimizers.schedules.CosineDecay(
            0.0, step_count - warmup_steps, warmup_target=rate, warmup_steps=warmup_steps
        )
    if schedule.optimizer == "adam" and is_tensorflow_on_cpu():
        from .cpu_kernels import FusedAdam

        return FusedAdam(rate)
    return keras.optimizers.get({"class_name": schedule.optimizer, "config": {"learning_rate": rate}})


def _run_epoch(step: Any, batches: Iterable[Batch], on_step: Callable[[], None] = lambda: None) -> dict[str, float]:
    """Returns the mean loss and accuracy, or no metrics if there are no `batches`."""
    totals, count = np.zeros(2), 0
    for inputs, labels in batches:
        totals += np.multiply(step(inputs, labels), len(labels))
        count += len(labels)
        on_step()
    return {"loss": totals[0] / count, "accuracy": totals[1] / count} if count else {}


def _create_step_callback(bar: Any, step_count: int, run: Run) -> Callable[[], None]:
    """Returns a callback that advances `bar` and, after the first steps, reports the estimated training time."""
    timestamps: list[float] = []

    def record_step() -> None:
        bar.update()
        if len(timestamps) <= STEPS_BEFORE_ESTIMATE:
            timestamps.append(time.perf_counter())
            if (
                len(timestamps) > STEPS_BEFORE_ESTIMATE
                and (seconds := float(np.median(np.diff(timestamps))) * step_count) > 30
            ):
                run.note(f"Training will take about {format_seconds(seconds)}. If it is stopped, it resumes.")

    return record_step


def _restore_checkpoint(file: Path, state: list[Any]) -> tuple[int, float, list[np.ndarray]] | None:
    try:
        with np.load(file) as archive:
            (epoch, best_accuracy), *arrays = archive.values()
    except FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile:
        return None
    for variable, array in zip(state, arrays, strict=False):
        variable.assign(array)
    return int(epoch), float(best_accuracy), arrays[len(state) :]
