"""Zero-shot heads and class descriptions."""

import csv
import re
from dataclasses import replace

import pytest

import wastebench
from tests.helpers.builtin_models import evaluate_accuracies
from wastebench import WastebenchError
from wastebench.execution.job import Job
from wastebench.plugin_api.plugin_manager import get_plugin_manager
from wastebench.runs.entry import make_entries


@pytest.mark.slow
def test_zero_shot_uses_class_names_or_descriptions_and_saves_no_text_encoder(
    tinted_dataset, tmp_path, data_directory, capfd
):
    assert evaluate_accuracies(["mean-colour-zeroshot"], tinted_dataset)[0] < 0.7
    assert "use the class names. For better prompts, pass --param descriptions=FILE" in capfd.readouterr().err
    (descriptions_file := tmp_path / "descriptions.csv").write_text(
        "Label;Description\no;something red\nR;a green thing\nR;green, all over\n"
    )
    assert evaluate_accuracies(["mean-colour-zeroshot"], tinted_dataset, descriptions=descriptions_file) == [1]
    assert "descriptions.csv for O, R; the class names for blue_ish" in capfd.readouterr().err
    saved = {file.name for file in data_directory.glob("runs/**/model/**/*") if file.is_file()}
    assert saved == {"model.json", "head.onnx", "backbone.onnx", "backbone.json", "backbone.reference.npy"}


@pytest.mark.slow
def test_only_zero_shot_runs_without_training_images(tinted_dataset, tmp_path):
    (tmp_path / "only").mkdir()
    test_only = tinted_dataset.rename(tmp_path / "only/test").parent
    (descriptions_file := tmp_path / "descriptions.csv").write_text("class,description\nO,red\nR,green\n")
    (result,) = wastebench.evaluate("mean-colour-zeroshot", test_only, params={"descriptions": descriptions_file})
    assert (result.n_test, result.metrics["accuracy"], result.val_metrics) == (36, 1, None)
    assert wastebench.predict(result.run_id, test_only / "test/R/0.png")[0]["prediction"] == "R"
    with pytest.raises(WastebenchError, match="no validation images"):
        wastebench.predict(result.run_id, test_only / "test/R/0.png", accuracy=0.9)
    with pytest.raises(WastebenchError, match="no training images"):
        wastebench.evaluate("mean-colour-guided", test_only)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("class,description\nglas,a jar\n", "line 2: the dataset has no class 'glas'. Did you mean 'glass'"),
        ("class,description\nglass,\n", "line 2: glass has no description"),
        ("class,description\nglass,a jar\n,a bottle\n", "line 3: this description has no class"),
        ("class,description\nglass,a jar, or a bottle\n", "Put quotes around"),
        ("glass,a jar\n", "no header row with the columns class and description"),
    ],
)
def test_an_invalid_descriptions_file_reports_the_line(text, cause, tmp_path):
    (tmp_path / "descriptions.csv").write_text(text)
    with pytest.raises(WastebenchError, match=re.escape(cause)):
        wastebench.read_descriptions(tmp_path / "descriptions.csv", ["glass", "metal"])


def test_descriptions_are_read_from_a_spreadsheet_export(tmp_path):
    (tmp_path / "descriptions.csv").write_text("Class;Description\r\nGlass ;a baby\u2019s  jar\r\n;\r\n", "utf-16")
    assert wastebench.read_descriptions(tmp_path / "descriptions.csv", ["glass", "metal"]) == {
        "glass": ["a baby's jar"]
    }


def test_the_published_datasets_describe_all_their_classes():
    described = [spec for spec in get_plugin_manager().list_specs(wastebench.DatasetSpec) if spec.descriptions]
    assert {"compostnet", "marine", "sekar"} <= {spec.name for spec in described}
    for spec in described:
        labels = {row["label"] for row in csv.DictReader(spec.manifest.read_text().splitlines())}
        assert wastebench.read_descriptions(spec.descriptions, sorted(labels)).keys() == labels


def test_descriptions_enter_the_fingerprint_only_for_a_model_that_uses_them(tmp_path):
    from wastebench.datasets.dataset import Dataset

    sekar, keys = get_plugin_manager().find_spec(wastebench.DatasetSpec, "sekar"), []
    dataset = Dataset.from_spec(sekar)
    for description in ("food", "plants"):
        (tmp_path / "descriptions.csv").write_text(f"class,description\norganic,{description}\n")
        sample = replace(dataset, spec=replace(sekar, descriptions=tmp_path / "descriptions.csv")).sample(20)
        jobs = [Job(entry, sample, 0) for entry in make_entries(["siglip2-zeroshot", "siglip2-lr"], ["none"], {})[0]]
        assert [job.class_descriptions for job in jobs] == [{"organic": [description]}, {}]
        keys.append([job.fingerprint.key for job in jobs])
    assert [before == after for before, after in zip(*keys, strict=True)] == [False, True]
