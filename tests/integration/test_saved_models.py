"""`evaluate`, `test` and `predict` on the same saved models."""

import csv
import json
import random
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

import wastebench
from tests.helpers import list_mlflow_runs, write_class_directories, write_file
from wastebench import WastebenchError
from wastebench.cli.main import main
from wastebench.datasets.demo import create_demo_dataset, draw_demo_image
from wastebench.metrics.predictions import escape_csv_cell


@pytest.fixture(scope="module")
def trained_data(tmp_path_factory, empty_mlflow_store):
    shutil.copy(empty_mlflow_store, directory := tmp_path_factory.mktemp("trained"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WASTEBENCH_HOME", str(directory))
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        return directory, wastebench.evaluate(["colour-rf", "majority"], "demo", params={"trees": "1,20"})


@pytest.fixture
def results(trained_data, data_directory):
    shutil.copytree(trained_data[0], data_directory)
    return trained_data[1]


def write_demo_images(directory, labels, count=6):
    return [
        write_file(directory / name / f"{index}.png", draw_demo_image(label, random.Random(f"new {name} {index}")))
        for name, label in labels.items()
        for index in range(count)
    ]


def test_a_sweep_is_sorted_and_flags_its_best_entry(results):
    assert [(result.entry, result.best_on_validation) for result in results] == [
        ("colour-rf trees=1", False),
        ("colour-rf trees=20", True),
        ("majority", False),
    ]
    assert 0 < results[2].latency_seconds < results[1].latency_seconds


def test_the_results_table_marks_the_best_entry_and_ties(results, capsys):
    assert main(["evaluate", "--model=majority", "--model=colour-rf", "--param=trees=20,21", "--dataset=demo"]) == 0
    rows = capsys.readouterr().out.splitlines()[2:5]
    assert [(row.split()[0], "≈" in row, row.endswith(" ms")) for row in rows] == [
        ("colour-rf", False, True),
        ("colour-rf", True, True),
        ("majority", False, True),
    ]
    assert sum("★" in row for row in rows) == 1


def test_a_value_that_matches_the_parameter_type_is_not_a_sweep():
    from wastebench.runs.entry import make_entries

    class Model:
        def __init__(self, seed: int, text: str = "", units: tuple[int, ...] = (), rate: float = 1): ...

    entries, _ = make_entries([Model], ["none"], {"text": "a,b", "units": "[1,2]", "rate": [1, 2]})
    assert [entry.label for entry in entries] == ["Model text=a,b units=[1, 2]", "Model rate=2.0 text=a,b units=[1, 2]"]


@pytest.fixture
def site(tmp_path):
    """A custom dataset with two unmatched classes, and a mirrored image from each of demo's splits."""
    site = tmp_path / "site"
    write_demo_images(site, {"Bottle": "bottle", "Vegetation": "peel", "wood": "box"})
    demo = create_demo_dataset()
    for split in ("train", "val", "test"):
        (image,) = demo.get_images([row for row in demo.get_split(split) if row.label == "bottle"][:1])
        write_file(site / f"Bottle/{split}.png", ImageOps.mirror(Image.fromarray(image)))
    return site


def test_unmatched_classes_and_invalid_mappings_are_rejected(results, site):
    run = results[1].run_id[:8]
    with pytest.raises(WastebenchError, match=r"no class for Vegetation \(6\), wood \(6\)"):
        wastebench.test(run, site)
    with pytest.raises(WastebenchError, match=r"the model has no class 'peal'\. Did you mean 'peel'"):
        wastebench.test(run, site, mapping={"Vegetation": "peal"})


@pytest.mark.slow
def test_another_dataset_is_deduplicated_scored_and_compared(results, site, capsys):
    run = results[1].run_id[:8]
    assert main(["test", run, "--dataset", str(site), "--map", "vegetation=peel", "--skip-unmatched", "--json"]) == 0
    output = capsys.readouterr()
    (result,) = json.loads(output.out)
    assert "Excluded 2 duplicates" in output.err
    assert (result["n_test"], result["dataset"], result["entry"]) == (13, "site", "colour-rf trees=20")
    assert result["metrics"]["f1_macro"] == pytest.approx(
        np.mean([result["per_class"][name]["f1"] for name in ("bottle", "peel")])
    )
    assert result["metrics"]["f1_macro"] > 0.8
    assert result["run_id"] in [mlflow_run.info.run_id for mlflow_run in list_mlflow_runs()]

    wastebench.test("majority", "site", mapping={"Vegetation": "peel", "wood": "box"})
    (comparison,) = wastebench.compare("majority", "colour-rf trees=20", datasets=[site])
    assert (comparison.metrics["accuracy"].first, comparison.metrics["accuracy"].second) == pytest.approx(
        (7 / 13, result["metrics"]["accuracy"])
    )
    assert wastebench.predict("colour-rf trees=20", site / "wood/0.png")[0]["run_id"] == results[1].run_id


@pytest.fixture
def files(tmp_path):
    """Twelve images of known classes, then six out-of-distribution images."""
    return write_demo_images(tmp_path / "new", {"can": "can", "box": "box"}) + write_class_directories(
        tmp_path / "new", {"other": 6}
    )


def test_the_model_abstains_on_out_of_distribution_images(results, files, capsys):
    predictions = wastebench.predict(results[1].run_id, files, accuracy=0.9)
    stderr = capsys.readouterr().err
    assert "from the training images" in stderr
    assert "  test: coverage " in stderr
    assert [prediction["prediction"] for prediction in predictions[12:]] == ["unsure"] * 6
    assert (
        np.mean(
            [
                prediction["prediction"] == file.parent.name
                for prediction, file in zip(predictions, files[:12], strict=False)
            ]
        )
        > 0.7
    )


def test_a_format_1_calibration_file_keeps_its_distances(results, files, data_directory):
    expected = wastebench.predict(results[1].run_id, files, accuracy=0.9)
    assert {prediction["reason"] for prediction in expected[12:]} == {"out of distribution"}
    (file,) = data_directory.rglob("evidence.npz")
    with np.load(file) as stored:
        arrays = {name: stored[name] for name in stored if not name.startswith("groups/")}
    np.savez(file, **arrays | {"format": np.array(1)})
    assert wastebench.predict(results[1].run_id, files, accuracy=0.9) == expected
    with np.load(file) as stored:
        assert stored["format"] == 2


def test_an_unreachable_accuracy_is_rejected(results, files):
    with pytest.raises(WastebenchError, match="needs a more accurate model"):
        wastebench.predict("majority", files, accuracy=0.9)


def test_a_moved_run_predicts_without_a_store(results, files, data_directory, tmp_path, monkeypatch):
    predictions = wastebench.predict(results[1].run_id, files, accuracy=0.9)
    moved_run = shutil.move(
        data_directory / results[1].predictions.parents[2].relative_to(results[1].predictions.parents[5]),
        tmp_path / "moved",
    )
    monkeypatch.setenv("WASTEBENCH_HOME", str(tmp_path / "empty"))
    assert wastebench.predict(moved_run, files, accuracy=0.9) == predictions
    assert not (tmp_path / "empty/mlflow.db").exists()


@pytest.mark.parametrize("model", ["colour-rf trees=20", "majority"])
def test_unreadable_files_are_listed_and_the_rest_predicted(model, results, tmp_path, capsys):
    files = write_demo_images(tmp_path / "new", {"=can": "can"}, 70)
    broken = write_file(tmp_path / "new/=can/10b.png", b"not an image")
    assert main(["predict", model, str(tmp_path / "new"), "gone.png", "--out", "predictions.csv"]) == 1
    assert f"Can't read {broken}: it is not an image.\nCan't read gone.png: no such file" in capsys.readouterr().err
    header, *rows = csv.reader((tmp_path / "cwd/predictions.csv").read_text().splitlines())
    assert header == ["image", "prediction", "p_bottle", "p_box", "p_can", "p_peel"]
    assert sorted(row[0] for row in rows) == sorted(escape_csv_cell(str(file)) for file in files)
