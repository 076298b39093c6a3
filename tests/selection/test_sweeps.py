"""Model selection after a sweep, and a suite's significance tests."""

import shutil

import pytest
from scipy.stats import ttest_ind

import wastebench
from tests.helpers import make_noise_image, write_file
from wastebench import WastebenchError
from wastebench.cli.main import main
from wastebench.runs.storage import list_stored_runs
from wastebench.selection.query import RunQuery, select_entry_runs, select_run_with_model


@pytest.fixture
def dataset(mlflow_store, install_plugin, tmp_path):
    """20 images per split. The model `controlled` reads the class from the corner pixel."""
    install_plugin("controlled_errors")
    for split_index, split in enumerate(("train", "val", "test")):
        for index in range(20):
            image = make_noise_image(20 * split_index + index)
            image.paste((255 * (index % 2),) * 3, (0, 0, 16, 16))
            write_file(tmp_path / "bins" / split / "ab"[index % 2] / f"{split}{index}.png", image)
    # Without given groups, each split's 20 names would be inferred to be one group.
    files = sorted((tmp_path / "bins").rglob("*.png"))
    rows = "".join(f"{file.relative_to(tmp_path / 'bins').as_posix()},{index}\n" for index, file in enumerate(files))
    write_file(tmp_path / "bins/metadata.csv", f"file_name,group\n{rows}".encode())
    return tmp_path / "bins"


def select_entry(text, **options):
    return select_run_with_model(RunQuery(text, **options)).fingerprint.entry


def test_a_bare_name_selects_the_best_on_validation_and_the_default_can_be_named(dataset, capsys):
    results = wastebench.evaluate("controlled", dataset, params={"errors": [2, 0, 8]})
    assert [result.val_metrics["accuracy"] for result in results] == [0.9, 1, 0.6]
    assert [result.best_on_validation for result in results] == [False, True, False]
    capsys.readouterr()
    assert wastebench.predict("controlled", dataset / "test/a/test0.png")[0]["run_id"] == results[1].run_id
    message = capsys.readouterr().err
    assert "Selected controlled errors=0, of 3 entries, by validation macro F1 (100.0)" in message
    assert 'write "controlled +none"' in message
    assert select_entry("controlled +none") == select_entry("controlled errors=2") == "controlled"
    assert select_entry("controlled errors=8") == "controlled errors=8"
    assert wastebench.compare("controlled", "controlled errors=0")[0].entries == ("controlled", "controlled errors=0")
    assert 'For the best on validation, write "controlled errors=0"' in capsys.readouterr().err


def test_selection_ignores_test_scores_other_datasets_and_stale_code(dataset, capsys):
    wastebench.evaluate("controlled", dataset, params={"errors": [4, 6]})
    worse, better = list_stored_runs()
    worse.record.scores["test"].metrics["f1_macro"] = 1.0
    worse.record.write(worse.directory)
    assert select_entry("controlled") == "controlled errors=4"
    assert [run.id for run in select_entry_runs(RunQuery("controlled"))] == [better.id]

    other_dataset = shutil.copytree(dataset, dataset.with_name("other"))
    (other_dataset / "train/a/train0.png").unlink()
    wastebench.evaluate("controlled", other_dataset, params={"errors": 8})
    assert select_entry("controlled") == "controlled errors=8"
    assert select_entry("controlled", datasets=[dataset]) == "controlled errors=4"
    with pytest.raises(WastebenchError, match="share no validation set"):
        select_entry_runs(RunQuery("controlled"))

    better.fingerprint.model.code["controlled_errors"] = "stale"
    better.record.write(better.directory)
    assert select_entry("controlled", datasets=[dataset]) == "controlled errors=6"
    assert "with stale code or no validation scores: controlled errors=4" in capsys.readouterr().err


def test_a_sweep_over_augmentations_marks_the_one_entry_that_the_bare_name_selects(dataset):
    results = wastebench.evaluate("controlled", dataset, augment=["flips", "none"], params={"errors": [0, 4]})
    best_entries = [result.entry for result in results if result.best_on_validation]
    assert best_entries == [select_entry("controlled")] == ["controlled errors=0"]
    assert select_entry("controlled +flips") == "controlled errors=0 +flips"


def test_a_sweep_without_a_validation_set_selects_nothing(dataset, tmp_path, capsys):
    shutil.copytree(dataset / "test", tmp_path / "test-only/test")
    arguments = ["evaluate", "--model=controlled", "--param=errors=0,4", f"--dataset={tmp_path / 'test-only'}"]
    assert main(arguments) == 0
    output = capsys.readouterr()
    assert "has no validation set" in output.err
    assert "★" not in output.out
    with pytest.raises(WastebenchError, match=r"Choose one:\n.*errors=0\n.*errors=4"):
        select_entry("controlled")
    assert main([*arguments, f"--dataset={dataset}"]) == 0
    assert [line.split("  ")[0] for line in capsys.readouterr().out.splitlines()[:6] if "★" in line] == [
        "controlled errors=0"
    ]


def write_suite(dataset, model, seeds, has_paper=True):
    paper = f'paper = [{{ model = "{model}", accuracy = 50.0 }}]' if has_paper else ""
    grid = f'grid = [{{ models = ["{model}"], augments = ["none", "flips"], seeds = {seeds} }}]'
    return write_file(
        dataset.with_name("suite.toml"), f'datasets = ["./bins"]\nt_test = true\n{paper}\n{grid}'.encode()
    )


def test_a_suite_decides_by_the_test_of_compare(dataset, capsys):
    suite_file = write_suite(dataset, "augmentation-sensitive", 2)
    report = wastebench.suite(suite_file)
    (test,) = report.t_tests
    expected = wastebench.compare("augmentation-sensitive", "augmentation-sensitive +flips")[0].metrics["accuracy"]
    assert (test["difference"], test["p"], test["significant"]) == (pytest.approx(1 / 20), 1, False)
    assert (test["p"], test["interval"], test["student_p"]) == (expected.p, expected.interval, None)
    annotations = [(result.augment, result.level_with_best, result.best_on_validation) for result in report.results]
    assert annotations == [("none", True, False)] * 2 + [("flips", False, True)] * 2
    assert main(["suite", str(suite_file)]) == 0
    output = capsys.readouterr().out
    assert "p = 1.000      not significant" in output
    assert "Student" not in output


def test_a_tie_in_a_suite_has_p_of_1(dataset):
    (test,) = wastebench.suite(
        write_suite(dataset, "controlled", 2), models="controlled", datasets=str(dataset)
    ).t_tests
    assert (test["difference"], test["p"], test["student_p"]) == (0, 1, None)


def test_students_test_appears_only_for_a_paper_and_where_seeds_vary(dataset, capsys):
    assert wastebench.suite(write_suite(dataset, "seed-sensitive", 2, has_paper=False)).t_tests[0]["student_p"] is None
    suite_file = write_suite(dataset, "seed-sensitive", 2)
    assert wastebench.suite(suite_file).t_tests[0]["student_p"] == pytest.approx(
        ttest_ind([0.9, 0.85], [0.95, 0.9]).pvalue
    )
    assert main(["suite", str(suite_file)]) == 0
    assert "paper's method (Student's t-test over seeds)" in capsys.readouterr().out
