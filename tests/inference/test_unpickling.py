import io
import pickle
from pickle import loads

import cloudpickle
import joblib
import numpy as np
import pytest

import wastebench
from tests.helpers import create_cache, encode_image, make_noise_image
from wastebench.datasets.store import ImageStore
from wastebench.inference.unpickling import resolve_stored_names, restrict_unpickling
from wastebench.utils.files import hash_bytes

LOADERS = {
    "pickle.loads": lambda data: pickle.loads(data),
    "pickle.load": lambda data: pickle.load(io.BytesIO(data)),
    "pickle.Unpickler": lambda data: pickle.Unpickler(io.BytesIO(data)).load(),
    "imported by name": lambda data: loads(data),
    "joblib": lambda data: joblib.load(io.BytesIO(data)),
}
# The defining modules of built-in classes in formats 1 and 2.
BUILT_IN_GLOBALS = {
    "adapters": "KerasModel SklearnModel",
    "augmentations": "NoAugmentation Flips Marin Nnamoko BackRep RandAugment",
    "baselines": "RandomGuess Majority",
    "classifiers": "Svm Logistic Forest NaiveBayes Neighbours Neural Dense Attention",
    "colour": "ColourForest",
    "export.writer": "write_network",
    "networks.scratch": "SimpleCnn AlexNet SmallCnn",
    "networks.tiny": "TinyMobileNet",
    "networks.training": "Schedule",
    "training": "Schedule",
    "transfer": "Transfer",
    "transfer.heads.text": "ZeroShot Guided",
    "transfer.model": "Transfer",
}


def pickle_global(module, name):
    return f"c{module}\n{name}\n.".encode()


def unpickle(data):
    with resolve_stored_names():
        return pickle.loads(data)


@pytest.mark.parametrize("loader", LOADERS)
def test_old_names_resolve_only_during_the_load(loader):
    data = pickle_global("wastebench.contract.resizing", "Resizing")
    with resolve_stored_names():
        assert LOADERS[loader](data) is wastebench.Resizing
    with pytest.raises(ModuleNotFoundError):
        LOADERS[loader](data)


def test_every_public_name_resolves_from_any_module():
    for name in wastebench.__all__:
        assert unpickle(pickle_global("wastebench.removed.module", name)) is getattr(wastebench, name)


@pytest.mark.parametrize("module", BUILT_IN_GLOBALS)
def test_built_in_classes_resolve_from_their_released_modules(module):
    for name in BUILT_IN_GLOBALS[module].split():
        assert unpickle(pickle_global(f"wastebench_plugins.{module}", name)).__name__ == name


def test_a_removed_module_resolves_to_its_package():
    assert unpickle(b"ccloudpickle.cloudpickle\nsubimport\n(Vwastebench.contract\ntR.") is wastebench
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        unpickle(b"ccloudpickle.cloudpickle\nsubimport\n(Vnot_installed\ntR.")


def test_a_private_object_loads_but_raises_on_use():
    job = unpickle(b"cwastebench.execution.job\nJob\n(I1\ntR.")
    with pytest.raises(AttributeError, match=r"'seed' of wastebench\.execution\.job\.Job.*train the model again"):
        _ = job.seed


def test_current_images_and_caches_survive_a_move_of_every_module(tmp_path):
    content = encode_image(make_noise_image(0))
    store = ImageStore(tmp_path / "images.arrow")
    store.write([(hash_bytes(content), content)])
    images = wastebench.LabelledImages(store.read, [hash_bytes(content)], [0])
    data = cloudpickle.dumps([images, create_cache()], protocol=3).replace(b"cwastebench.", b"cwastebench.moved.")
    assert b"wastebench.moved.images" in data
    restored_images, cache = unpickle(data)
    np.testing.assert_array_equal(cache.rows(["key"], restored_images, lambda batch: batch.arrays(8)), images.arrays(8))


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("name", ["wastebench.api.ui.ui", "subprocess.run", "cloudpickle.cloudpickle.subimport"])
def test_resolving_names_does_not_lift_the_restriction(loader, name):
    with restrict_unpickling(), resolve_stored_names(), pytest.raises(wastebench.WastebenchError, match=name):
        LOADERS[loader](pickle_global(*name.rsplit(".", 1)))
