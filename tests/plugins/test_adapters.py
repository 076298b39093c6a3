"""The base classes for third-party models."""

from dataclasses import dataclass

import pytest

from tests.helpers.builtin_models import assert_conforms, create_job
from wastebench_plugins.adapters import KerasModel


@pytest.mark.slow
def test_a_keras_cv_backbone_runs_through_the_adapter(tmp_path):
    @dataclass(kw_only=True)
    class FromKerasCv(KerasModel):
        def build(self, classes):
            import keras
            import keras_cv

            backbone = keras_cv.models.ResNetBackbone(
                stackwise_filters=[64],
                stackwise_blocks=[1],
                stackwise_strides=[1],
                include_rescaling=True,
                block_type="basic_block",
            )
            head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(classes, activation="softmax")]
            return keras.Sequential([keras.Input((32, 32, 3)), backbone, *head])

    assert_conforms(create_job(FromKerasCv), tmp_path)
