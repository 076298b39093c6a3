"""Fine-tuning, and its reuse between heads."""

import numpy as np
import pytest

import wastebench
from tests.helpers import (
    create_cache,
    list_logged_epochs,
)
from tests.helpers.builtin_models import create_job, evaluate_accuracies
from wastebench import WastebenchError
from wastebench.execution.job import train_model


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["finetune", "staged"])
def test_heads_share_one_fine_tuning_which_changes_the_features(scheme, stub_backbones, tmp_path):
    cache, embeddings = create_cache(tmp_path / "cache"), []
    for head, head_scheme in (("lr", "frozen"), ("nn", scheme), ("svm", scheme)):
        job = create_job(f"mobilenetv2-{head}", "marin", scheme=head_scheme, epochs=3)
        model, _ = train_model(job, tmp_path / head, cache)
        embeddings.append(model.embed(job.dataset.get_images(job.dataset.get_shuffled_rows("val"))))
    assert len(list(tmp_path.glob("cache/*/files/curves.json"))) == 1
    assert list_logged_epochs(tmp_path / "svm") == [1, 2, 3]
    assert np.array_equal(embeddings[1], embeddings[2])
    assert not np.allclose(embeddings[0], embeddings[1])


@pytest.mark.slow
def test_a_keras_backbone_is_fine_tuned_and_quantised(tinted_dataset):
    (result,) = wastebench.evaluate(
        ["conv-lr"], [tinted_dataset], params={"scheme": "finetune", "epochs": 1, "precision": "int8"}
    )
    assert result.metrics["accuracy"] > 0.8


def test_fine_tuning_an_onnx_backbone_is_rejected(tinted_dataset):
    with pytest.raises(WastebenchError, match="needs a Keras backbone"):
        evaluate_accuracies(["mean-colour-lr"], tinted_dataset, scheme="finetune")


@pytest.mark.slow
def test_force_fine_tunes_again_once_for_all_heads_and_keeps_frozen_features(tinted_dataset, data_directory):
    def count_cached(title):
        """Counts the cache directories with weights or features whose key starts with `title`."""
        keys = [file for file in data_directory.glob("cache/*/key.json") if file.read_text().startswith(f'["{title}"')]
        return sum(any([*file.parent.glob("files"), *file.parent.glob("*.npz")]) for file in keys)

    for force in (False, True):
        params = {"scheme": "staged", "epochs": 2, "frozen_epochs": 1}
        wastebench.evaluate(["conv-lr", "conv-knn"], [tinted_dataset], params=params, force=force)
    titles = ("conv graph", "conv features", "conv fine-tuning", "fine-tuned conv features")
    assert [count_cached(title) for title in titles] == [1, 1, 2, 2]
