"""A built-in's version replaces its source in every key, so its outputs may change only with that version.

After bumping one, record the new outputs with `python -m tests.plugins.test_versions COMPONENT...`.
"""

import json
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import pytest
from PIL import Image

import wastebench
from tests.helpers import REPOSITORY_ROOT, create_cache, encode_image, make_noise_image, skip_unless_ci, write_file
from tests.helpers.known_outputs import TEST_IMAGES, StubRun, fit_and_predict, make_image_ids, read_image
from wastebench import CodeVersion, Images, Resizing, TrainingImages
from wastebench.fingerprint.component import PIXEL_PIPELINE
from wastebench.plugin_api.plugin_manager import get_plugin_manager
from wastebench_plugins import versions
from wastebench_plugins.adapters import SklearnModel
from wastebench_plugins.backbones import hub
from wastebench_plugins.backbones.builtin import BACKBONES
from wastebench_plugins.backbones.checkpoints import locate_weights
from wastebench_plugins.backbones.extractor import Extractor
from wastebench_plugins.backbones.keras import adapter
from wastebench_plugins.backbones.storage import GRAPH_FILE

KNOWN_OUTPUTS_FILE = REPOSITORY_ROOT / "tests/data/known_outputs.json"

VERSIONS = {
    component: number
    for version in (PIXEL_PIPELINE, *vars(versions).values())
    if isinstance(version, CodeVersion)
    for component, number in version.numbers.items()
}

# Relative to the largest value: above the effect of another SIMD width or library build, below that of a code change.
DETERMINISTIC_TOLERANCE, TRAINING_TOLERANCE = 2e-3, 2e-2

SUMMARY_LENGTH = 24  # values recorded per output
SLOW_COMPONENTS = {"training", "neural heads", "fine-tuning", "randaugment", "classical heads", "text heads"}
PRETRAINED_COMPONENTS = {
    "networks",
    "distillation",
    "backbones",
    "int8",
    "keras trunks",
    "transformer graphs",
    "timm models",
    "transformers models",
}


def create_extractor(directory, name, size, pooled=True):
    backbone = wastebench.find_backbone(name)
    return Extractor.from_pretrained(backbone, locate_weights(backbone), "", size, create_cache(directory), pooled)


def extract_features(*arguments, **options):
    return create_extractor(*arguments, **options)(TEST_IMAGES)


def list_int8_scales(directory):
    """Returns the quantisation scales, since the features differ between CPUs with and without VNNI."""

    def list_scales(name):
        quantised = create_extractor(directory, name, 56).to_precision("int8", Images(read_image, make_image_ids(0, 8)))
        graph = onnx.load(quantised.directory / GRAPH_FILE).graph
        used = {node.input[1] for node in graph.node if node.op_type == "DequantizeLinear"}
        return np.sort([onnx.numpy_helper.to_array(scale).max() for scale in graph.initializer if scale.name in used])

    return {name: list_scales(name) for name in ("mobilenetv2", "dinov2")}


def augment_images(name, **params):
    spec = get_plugin_manager().find_spec(wastebench.AugmentationSpec, name)
    views = TrainingImages(
        read_image, make_image_ids(0, 14), np.zeros(14), 1, spec.cls(**spec.preset, **params).views()
    )
    return {f"{name}, fixed": views.views(2).arrays(48), f"{name}, an epoch": views.epoch(1).arrays(48)}


def decode_and_resize(directory):
    exif = Image.Exif()
    exif[0x0112] = 6
    translucent = make_noise_image(1).convert("RGBA")
    translucent.putalpha(make_noise_image(2).convert("L"))
    files = [
        encode_image(make_noise_image(0, (640, 480)), "JPEG", exif=exif),
        encode_image(translucent),
        encode_image(make_noise_image(3).convert("P")),
    ]
    images = Images(lambda index: files[int(index)], ["0", "1", "2", "0 40 90 300 420"])  # the last is a crop
    resizings = [Resizing(), Resizing("bilinear", "shorter", 0.875, "round"), Resizing(fit="longer", border=(1, 2, 3))]
    return {resizing.fit: images.resized(resizing).arrays((24, 32)) for resizing in resizings}


def run_keras_architecture(directory):
    """One architecture suffices, since test_backbones.py compares all of them with reference features."""
    backbone = replace(BACKBONES["mobilenetv2"], onnx=None)
    return {
        "mobilenetv2": adapter.build_network(backbone, locate_weights(backbone), 64)(
            TEST_IMAGES.arrays(64).astype(np.float32)
        )
    }


def replace_backgrounds(directory):
    return augment_images(
        "backrep+plain", backgrounds=write_file(directory / "backgrounds/0.png", make_noise_image(99)).parent
    )


def run_transformer_graphs(directory):
    siglip2 = BACKBONES["siglip2"]
    text = siglip2.text(locate_weights(siglip2), ["A photo of a Can."])
    return {
        "dinov2": extract_features(directory, "dinov2", 56),
        "siglip2": extract_features(directory, "siglip2", 64),
        "text": text,
    }


def train_networks(directory):
    return (
        fit_and_predict(directory, "simple-cnn", epochs=1, size=16)
        | fit_and_predict(directory, "alexnet", epochs=1, size=64, learning_rate=1e-6)
        | fit_and_predict(directory, "tiny-mobilenet", epochs=2, size=32, learning_rate=1e-4)
    )


def run_mobilenet(directory):
    return {
        "pooled": extract_features(directory, "mobilenetv2", 64),
        "patches": extract_features(directory, "mobilenetv2", 64, pooled=False),
    }


class MeanColour(SklearnModel):
    def build(self):
        from sklearn.naive_bayes import GaussianNB

        return GaussianNB()

    def features(self, image):
        return image.mean(axis=(0, 1))


def predict_with_sklearn_adapter(directory):
    """The Keras adapter is the base of the built-in networks, whose outputs are recorded as "training"."""
    model, train = (
        MeanColour(seed=1, size=16),
        TrainingImages(read_image, make_image_ids(0, 32), np.arange(32) % 3, seed=1),
    )
    model.fit(train, train.take([]), StubRun(create_cache(directory), directory))
    return {"sklearn": model.predict_proba(TEST_IMAGES)}


COMPONENTS = {
    "adapters": (predict_with_sklearn_adapter, DETERMINISTIC_TOLERANCE),
    "pixels": (decode_and_resize, DETERMINISTIC_TOLERANCE),
    "baselines": (lambda directory: fit_and_predict(directory, "random", "majority"), DETERMINISTIC_TOLERANCE),
    "colour": (
        lambda directory: {
            "features": get_plugin_manager().find_spec(wastebench.ModelSpec, "colour-rf").cls(seed=0).embed(TEST_IMAGES)
        },
        DETERMINISTIC_TOLERANCE,
    ),
    "training": (
        lambda directory: fit_and_predict(directory, "small-cnn", epochs=2, width=32, height=32),
        TRAINING_TOLERANCE,
    ),
    "networks": (train_networks, TRAINING_TOLERANCE),
    "distillation": (
        lambda directory: (
            fit_and_predict(directory, "distilled-1mb", epochs=2, size=48, learning_rate=1e-4)
            | fit_and_predict(directory, "distilled-25mb", precision="fp32")
        ),
        TRAINING_TOLERANCE,
    ),
    "classical heads": (
        lambda directory: fit_and_predict(directory, "lr", "svm", "knn", "rf", "nb"),
        TRAINING_TOLERANCE,
    ),
    "neural heads": (
        lambda directory: fit_and_predict(directory, "nn", "dense", "attention", epochs=3),
        TRAINING_TOLERANCE,
    ),
    "text heads": (lambda directory: fit_and_predict(directory, "zeroshot", "guided"), DETERMINISTIC_TOLERANCE),
    "fine-tuning": (
        lambda directory: fit_and_predict(directory, "nn", scheme="staged", epochs=3, finetune_rate=1e-3),
        TRAINING_TOLERANCE,
    ),
    "backbones": (run_mobilenet, DETERMINISTIC_TOLERANCE),
    "int8": (list_int8_scales, DETERMINISTIC_TOLERANCE),
    "keras trunks": (run_keras_architecture, DETERMINISTIC_TOLERANCE),
    "transformer graphs": (run_transformer_graphs, DETERMINISTIC_TOLERANCE),
    "timm models": (
        lambda directory: {"resnet18": extract_features(directory, "timm/resnet18.a1_in1k", None)},
        DETERMINISTIC_TOLERANCE,
    ),
    "transformers models": (
        lambda directory: {"resnet-50": extract_features(directory, "microsoft/resnet-50", None)},
        DETERMINISTIC_TOLERANCE,
    ),
    "flips": (lambda directory: augment_images("flips"), DETERMINISTIC_TOLERANCE),
    "transformations": (lambda directory: augment_images("marin") | augment_images("nnamoko"), DETERMINISTIC_TOLERANCE),
    "backrep": (replace_backgrounds, DETERMINISTIC_TOLERANCE),
    "randaugment": (lambda directory: augment_images("randaugment"), DETERMINISTIC_TOLERANCE),
}


def compute_outputs(component, directory):
    """Returns `component`'s outputs by name. A long output is reduced by a fixed random projection."""

    def summarise(output):
        values = np.asarray(output, np.float64).ravel()
        if len(values) > SUMMARY_LENGTH:
            values = (
                np.random.RandomState(0).standard_normal((SUMMARY_LENGTH, len(values))) @ values / len(values) ** 0.5
            )
        return [float(f"{value:.5g}") for value in values]

    return {name: summarise(output) for name, output in COMPONENTS[component][0](directory).items()}


def list_changed_outputs(component, actual, known):
    def is_unchanged(name):
        expected = known.get(name, [0])
        return actual.get(name) == pytest.approx(expected, abs=COMPONENTS[component][1] * max(map(abs, expected)))

    return [name for name in actual | known if not is_unchanged(name)]


def record_outputs(component, file=KNOWN_OUTPUTS_FILE):
    known = json.loads(file.read_text()) if file.exists() else {}
    with TemporaryDirectory() as directory:
        actual = compute_outputs(component, Path(directory))
    if component in known and known[component]["number"] >= VERSIONS[component]:
        changed = list_changed_outputs(component, actual, known[component]["outputs"])
        raise SystemExit(
            f"Bump the version of {component!r} first. Outputs that differ: {', '.join(changed) or 'none'}."
        )
    known[component] = {"number": VERSIONS[component], "outputs": actual}
    file.write_text(
        "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(known[name])}" for name in sorted(known)) + "\n}\n"
    )


def create_case(component):
    if component in PRETRAINED_COMPONENTS:
        return pytest.param(component, marks=[pytest.mark.slow, pytest.mark.network])
    return pytest.param(component, marks=pytest.mark.slow) if component in SLOW_COMPONENTS else component


@pytest.mark.parametrize("component", [create_case(component) for component in VERSIONS])
def test_outputs_change_only_with_their_version(component, tmp_path):
    known = json.loads(KNOWN_OUTPUTS_FILE.read_text())[component]
    assert known["number"] == VERSIONS[component], f"Record it: python -m tests.plugins.test_versions {component!r}"
    if component.endswith(" models") and not all(map(find_spec, hub.REQUIRED_PACKAGES)):
        pytest.skip("needs the torch extra")
    try:
        actual = compute_outputs(component, tmp_path)
    except wastebench.WastebenchError as error:
        skip_unless_ci(error)
    assert list_changed_outputs(component, actual, known["outputs"]) == [], (
        f"Bump the version of {component!r}, or old results will be reused."
    )


def test_changed_outputs_are_recorded_only_under_a_higher_version(tmp_path, monkeypatch):
    record_outputs("flips", file := tmp_path / "known.json")
    monkeypatch.setattr("wastebench_plugins.augmentations.Flips.views", lambda _: [wastebench.PLAIN] * 2)
    with pytest.raises(SystemExit, match="Outputs that differ: flips, fixed"):
        record_outputs("flips", file)
    monkeypatch.setitem(VERSIONS, "flips", VERSIONS["flips"] + 1)
    record_outputs("flips", file)
    assert json.loads(file.read_text())["flips"]["number"] == VERSIONS["flips"]


if __name__ == "__main__":
    for component_name in sys.argv[1:]:
        record_outputs(component_name)
