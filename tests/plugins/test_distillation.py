"""The distilled students."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wastebench
from tests.helpers import create_cache
from tests.helpers.builtin_models import create_job
from tests.helpers.known_outputs import TEST_IMAGES, StubRun, make_image_ids, read_image
from wastebench import Images, TrainingImages
from wastebench.execution.job import train_model
from wastebench_plugins.distillation.batches import decode_images, draw_batches
from wastebench_plugins.distillation.schedule import get_step_count
from wastebench_plugins.distillation.teacher import create_transfer_set, soften_probabilities


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(2, 30), st.floats(0.3, 0.8), st.sampled_from([20, 1000]))
def test_soft_labels_keep_the_prediction_and_reach_the_confidence(class_count, confidence, logit_scale):
    logits = np.random.default_rng(0).normal(0, logit_scale, (50, class_count))
    probabilities = np.exp(logits - logits.max(axis=1, keepdims=True))
    soft_labels = soften_probabilities(probabilities / probabilities.sum(axis=1, keepdims=True), confidence)
    assert soft_labels.sum(axis=1) == pytest.approx(1, abs=1e-5)
    assert (soft_labels.argmax(axis=1) == logits.argmax(axis=1)).all()
    assert soft_labels.max(axis=1).mean() == pytest.approx(confidence + (1 - confidence) / class_count, abs=0.05)


def test_labels_override_the_teacher_and_unlabeled_images_follow_it(tmp_path):
    run = StubRun(None, tmp_path, predict_teacher=lambda images: np.tile([0.2, 0.7, 0.1], (len(images), 1)))
    run.unlabeled = Images(read_image, make_image_ids(10, 12))
    transfer_set = create_transfer_set(TrainingImages(read_image, make_image_ids(0, 3), [2, 0, 1], 0), 0.8, run)
    assert transfer_set.soft_labels.argmax(axis=1).tolist() == [2, 0, 1, 1, 1]
    assert transfer_set.soft_labels.sum(axis=1) == pytest.approx(1)


def test_an_epoch_has_full_batches_that_pair_every_image_with_its_label(tmp_path):
    with (tmp_path / "pixels").open("w+b") as file:
        assert (decode_images([TEST_IMAGES, TEST_IMAGES], 16, file)[4:] == TEST_IMAGES.arrays(20)).all()
    pixels = np.broadcast_to(np.arange(9, dtype=np.uint8)[:, None, None, None], (9, 20, 20, 3)).copy()
    batches = list(draw_batches(pixels, np.arange(9), 16, 4, np.random.default_rng(0)))
    assert [batch.shape for batch, _ in batches] == [(4, 16, 16, 3)] * 3
    assert all((batch.transpose() == labels).all() for batch, labels in batches)
    assert {label for _, labels in batches for label in labels} == set(range(9))


def test_more_images_get_more_steps_and_fewer_epochs():
    image_counts = np.array([32, 320, 3200, 32_000])
    step_counts = np.array([get_step_count(count) for count in image_counts])
    assert (np.diff(step_counts) > 0).all()
    assert (np.diff(step_counts / image_counts) < 0).all()


@pytest.mark.parametrize(("image_count", "expected"), [(300, 60), (14_626, 3)])  # the second is sekar's
def test_tiny_mobilenet_trains_longer_on_few_images(image_count, expected, tmp_path):
    from wastebench_plugins.networks.tiny import TinyMobileNet

    model = TinyMobileNet.__new__(TinyMobileNet)  # without its weights
    assert model._resolve_epochs(image_count, StubRun(None, tmp_path)) == expected


def test_the_probe_learns_a_class_boundary_from_unlabeled_images(install_plugin, tmp_path):
    from wastebench_plugins.distillation.probe import DistilledProbe

    install_plugin("small_backbones")
    class_by_key = dict(zip(Images(read_image, make_image_ids(0, 64)).keys, np.arange(64) % 3, strict=True))
    run = StubRun(
        create_cache(tmp_path), tmp_path, lambda images: np.eye(3)[[class_by_key[key] for key in images.keys]]
    )
    run.unlabeled = Images(read_image, make_image_ids(3, 60))
    train = TrainingImages(read_image, make_image_ids(0, 2), [0, 1], 0)  # the third class has no labeled image
    model = DistilledProbe(seed=0, backbone="mean-colour", size=16)
    model.fit(train, train.take([]), run)
    assert model.predict_proba(TEST_IMAGES).argmax(axis=1).tolist() == [0, 1, 2, 0]


@pytest.mark.extended
@pytest.mark.network
@pytest.mark.parametrize(("name", "megabytes"), [("distilled-1mb", 1.08), ("distilled-5mb", 5), ("distilled-25mb", 25)])
def test_a_student_is_saved_and_exported_within_its_size(name, megabytes, mlflow_store, tmp_path):
    params = {"teacher": "colour-rf"} | ({} if name == "distilled-25mb" else {"epochs": 8})
    (result,) = wastebench.evaluate(name, "demo", params=params, sample=60)
    assert result.model_size_bytes < megabytes * 1e6
    assert wastebench.export(name, "onnx", tmp_path / "onnx").files[0].agreement > 0.9
    record = wastebench.export(name, "litert", tmp_path / "litert", accuracy=0.3)
    assert record.files[1].size_bytes < megabytes * 1e6
    assert "teacher colour-rf" in (tmp_path / "litert/README.md").read_text()


@pytest.mark.extended
@pytest.mark.network
def test_an_interrupted_student_resumes_exactly(monkeypatch, tmp_path):
    from wastebench.execution.run_context import RunContext
    from wastebench_plugins.training import loop

    monkeypatch.setattr(loop, "CHECKPOINT_BYTES_PER_SECOND", np.inf)
    job, log_epoch = replace(create_job("distilled-1mb", epochs=2, size=32), shots=2), RunContext.log_epoch

    def interrupt_second_epoch(run, epoch, **metrics):
        if epoch == 2:
            raise KeyboardInterrupt
        log_epoch(run, epoch, **metrics)

    def train(directory):
        return train_model(job, tmp_path / directory, job.create_cache())[0].predict_proba(TEST_IMAGES)

    expected = train("complete")
    with monkeypatch.context() as patch:
        patch.setattr(RunContext, "log_epoch", interrupt_second_epoch)
        with pytest.raises(KeyboardInterrupt):
            train("interrupted")
    assert list((tmp_path / "interrupted/checkpoints").glob("*.npz"))
    assert (train("interrupted") == expected).all()


@pytest.mark.slow
def test_folding_frozen_normalisation_keeps_the_outputs_and_restores_the_weights():
    import keras
    from keras import layers

    from wastebench_plugins.training.cpu_kernels import fold_frozen_batch_norm

    x = pixels = keras.Input((8, 8, 3))
    for convolution in (layers.Conv2D(4, 3, use_bias=False), layers.DepthwiseConv2D(3, use_bias=False)):
        x = layers.BatchNormalization()(convolution(x))
    network, rng = keras.Model(pixels, x), np.random.default_rng(0)
    network.set_weights([rng.uniform(0.5, 2, weight.shape) for weight in network.weights])
    network.trainable = False
    batch, kernel = rng.normal(size=(2, 8, 8, 3)), network.get_weights()[0]
    expected = network(batch).numpy()
    with fold_frozen_batch_norm(network):
        assert not np.allclose(network.get_weights()[0], kernel)
        assert network(batch).numpy() == pytest.approx(expected, abs=1e-3)
    assert (network(batch).numpy() == expected).all()
