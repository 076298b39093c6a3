"""Every built-in model conforms to the plugin contract, and explains its parameters."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.helpers.builtin_models import assert_conforms, create_job, predict_test_split
from wastebench import ModelSpec, WastebenchError
from wastebench.plugin_api.parameters import get_parameters
from wastebench.plugin_api.plugin_manager import MODEL_NAME_PATTERN, get_plugin_manager
from wastebench_plugins import augmentations, models
from wastebench_plugins.adapters import KerasModel, SklearnModel
from wastebench_plugins.backbones.builtin import BACKBONES
from wastebench_plugins.distillation.network import DistilledNetwork

# Every head and every backbone, but not every combination.
PAIRS = [f"{backbone}-{head}" for backbone, head in zip([*BACKBONES, "siglip2"], models.HEADS, strict=True)]
NAMES = [
    pytest.param(spec.name, marks=[pytest.mark.extended] if spec.cls is DistilledNetwork else [])
    for spec in models.wastebench_models()
]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NAMES, *PAIRS, "dinov2+siglip2-svm"])
def test_every_model_conforms_to_the_contract(name, stub_backbones, tmp_path):
    assert_conforms(create_job(name, **({"size": 16} if name == "simple-cnn" else {})), tmp_path)


@pytest.mark.parametrize("head", ["lr", "svm", "knn", "rf", "nb", "guided", pytest.param("nn", marks=pytest.mark.slow)])
def test_a_head_trains_on_one_image_per_class(head, install_plugin, tmp_path):
    install_plugin("small_backbones")
    job = replace(create_job(f"mean-colour-{head}", size=16), shots=1)
    job = replace(job, dataset=job.get_drawn_dataset())
    probabilities = predict_test_split(job, tmp_path / "run")
    assert probabilities.sum(axis=1) == pytest.approx(1, abs=1e-3)
    if head == "knn":  # five neighbours would be a tie of all classes
        assert set(probabilities.ravel()) == {0, 1}


def test_every_parameter_has_a_description():
    specs = [*models.wastebench_models(), *models.wastebench_heads(), *augmentations.wastebench_augmentations()]
    specs += [ModelSpec(cls.__name__, cls) for cls in (KerasModel, SklearnModel)]
    descriptions = {
        (spec.name, name): parameter.description for spec in specs for name, parameter in get_parameters(spec).items()
    }
    assert {("dense", "epochs"), ("marin", "shear"), ("small-cnn", "width")} <= descriptions.keys()
    assert [key for key, description in descriptions.items() if not description] == []


def test_listing_the_built_ins_imports_no_framework():
    script = "import sys, wastebench; wastebench.models(); print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "wastebench_plugins.models" in modules
    assert not modules & {"cv2", "keras", "onnx", "onnxruntime", "openvino", "sklearn", "tensorflow", "torch"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("dinov2-zeroshot", "needs a backbone with a text encoder"),
        ("dinov2+siglip2-attention", "takes one backbone, not 2"),
        ("dinov2+dinov2-svm", "one backbone twice"),
        ("dinov2+siglp2-svm", "Unknown backbone 'siglp2'. Did you mean 'siglip2'?"),
        ("siglp2-svm", "Did you mean 'siglip2-svm'?"),
        ("timm/resnet18.a1_in1k", "write timm/resnet18.a1_in1k:HEAD, where HEAD is one of lr, svm"),
        ("timm/resnet18.a1_in1k:linear", "needs a head"),
        ("../outside:lr", "Unknown model"),
    ],
)
def test_an_invalid_model_name_reports_the_cause(name, cause):
    with pytest.raises(WastebenchError, match=re.escape(cause)):
        get_plugin_manager().find_spec(ModelSpec, name)


def test_model_names_accept_hub_ids_and_reject_paths():
    assert all(map(MODEL_NAME_PATTERN.fullmatch, ["random", "timm/resnet18.a1_in1k@main+dinov2:lr"]))
    assert not any(map(MODEL_NAME_PATTERN.fullmatch, ["/etc:lr", "a/../b:lr", "a//b:lr", "a b", "a|b", "a/"]))
