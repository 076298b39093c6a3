import json

import numpy as np
import pytest
from PIL import Image

import wastebench
from tests.helpers import make_noise_image, run_cli, write_file
from wastebench.auditing.label_errors import find_label_errors
from wastebench.datasets.manifest import Row


def test_label_errors_rank_first_even_if_shared_by_a_group():
    rng = np.random.default_rng(0)
    truth = np.arange(300) % 4
    features = (np.eye(4, 30)[truth] * 5 + rng.normal(size=(300, 30))).astype(np.float32)
    features[:6], truth[:6] = features[0], truth[0]
    changed = [*range(6), 50, 101, 202]
    noisy_labels = truth.copy()
    noisy_labels[changed] = (truth[changed] + 1) % 4
    rows = [
        Row(f"{index:03}", str(index), "abcd"[noisy_labels[index]], "test", str(max(index, 5))) for index in range(300)
    ]
    top_errors = find_label_errors(rows, features)[: len(changed) + 2]
    assert {(f"{index:03}", "abcd"[truth[index]]) for index in changed} <= {
        (error.path, error.likelier) for error in top_errors
    }


@pytest.mark.slow
def test_labels_are_checked_with_a_models_features(tmp_path):
    for index in range(40):
        image = Image.blend(make_noise_image(index), Image.new("RGB", (96, 72), ("red", "blue")[index % 2]), 0.7)
        write_file(tmp_path / f"d/{('red', 'blue')[index % 2 != (index == 7)]}/{index}.png", image)
    write_file(tmp_path / "d/red/broken.png", b"")
    write_file(tmp_path / "d/stray.png", make_noise_image(99))
    process = run_cli("datasets", "audit", tmp_path / "d", "--labels", "--model", "colour-rf", "--json")
    report = json.loads(process.stdout)
    assert [[error[key] for key in ("path", "label", "likelier")] for error in report["suspect_labels"]] == [
        ["red/7.png", "red", "blue"]
    ]
    assert Image.open(report["labels_picture"]).width > 300


def test_a_model_without_embed_cannot_check_labels():
    with pytest.raises(wastebench.WastebenchError, match="random has no `embed`"):
        wastebench.audit("demo", labels=True, model="random")
