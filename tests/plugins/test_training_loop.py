"""Resumption and determinism of the training loop."""

import os

import numpy as np
import pytest

from tests.helpers.builtin_models import create_job, predict_test_split
from wastebench.execution.run_context import RunContext


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "params", "bytes_per_second", "resumed_epochs"),
    [
        ("small-cnn", {}, np.inf, [3, 4]),
        ("small-cnn", {}, 1, [1, 2, 3, 4]),
        ("mobilenetv2-nn", {"scheme": "staged"}, np.inf, [3, 4]),
        ("mobilenetv2-nn", {"scheme": "staged", "frozen_epochs": 1}, 1, [2, 3, 4]),  # a stage ends in a checkpoint
    ],
)
def test_training_resumes_to_the_same_predictions(
    name, params, bytes_per_second, resumed_epochs, stub_backbones, tmp_path, monkeypatch
):
    monkeypatch.setattr("wastebench_plugins.training.loop.CHECKPOINT_BYTES_PER_SECOND", bytes_per_second)
    job = create_job(name, "nnamoko", epochs=4, **params)
    expected = predict_test_split(job, tmp_path / "complete/run")
    log_epoch, logged = RunContext.log_epoch, []

    def interrupt_once(run, epoch, **metrics):
        logged.append(epoch)
        if logged == [1, 2, 3]:
            raise KeyboardInterrupt
        log_epoch(run, epoch, **metrics)

    monkeypatch.setattr(RunContext, "log_epoch", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        predict_test_split(job, tmp_path / "interrupted/run")
    assert np.array_equal(predict_test_split(job, tmp_path / "interrupted/run"), expected)
    assert logged == [1, 2, 3, *resumed_epochs]


@pytest.mark.parametrize(
    ("gpu_names", "expected_flags"), [(("NVIDIA H100",), ["--xla_gpu_deterministic_ops=true"]), ((), [])]
)
def test_jax_gets_deterministic_ops_on_a_gpu_and_keeps_the_users_flags(monkeypatch, gpu_names, expected_flags):
    from wastebench_plugins.training import loop

    monkeypatch.setattr(loop, "gpus", lambda: gpu_names)
    monkeypatch.setattr(loop.keras.backend, "backend", lambda: "jax")
    monkeypatch.setattr(loop.keras.utils, "clear_session", lambda: None)
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=here")
    loop.reset_random_state(0)
    assert os.environ["XLA_FLAGS"].split() == [*expected_flags, "--xla_dump_to=here"]
