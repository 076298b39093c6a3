from dataclasses import dataclass

import pytest

import wastebench
from wastebench_plugins.adapters import SklearnModel


def define_model_class(scale):
    """Like a notebook's class, it can't be imported by name."""

    @dataclass(kw_only=True)
    class MeanColor(SklearnModel):
        size: int = 8

        def build(self):
            from sklearn.naive_bayes import GaussianNB

            return GaussianNB()

        def features(self, image):
            return scale * image.mean(axis=(0, 1))

    return MeanColor


@pytest.mark.slow
def test_an_adapter_subclass_with_a_field_is_reused_until_its_code_changes(mlflow_store):
    results = [wastebench.evaluate(define_model_class(scale), "demo")[0] for scale in (1, 1, 2)]
    assert [result.reused for result in results] == [False, True, False]
