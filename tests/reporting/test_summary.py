"""`report --summary`, learning curves and corruption tables."""

import re
import shutil
import subprocess
from importlib import metadata
from itertools import count

import numpy as np
import pytest

import wastebench
from tests.helpers import create_scored_run, write_class_directories, write_file
from wastebench import WastebenchError
from wastebench.cli.main import main
from wastebench.datasets.manifest import Manifest
from wastebench.fingerprint.identity import ComponentFingerprint, TrainingRun
from wastebench.images.corruptions import CORRUPTIONS
from wastebench.metrics.predictions import Predictions
from wastebench.runs.corruption_results import SAMPLE_FILE, get_corrupted_predictions_file, read_corruption_results
from wastebench.runs.record import RunRecord
from wastebench.runs.result import build_results
from wastebench.runs.result_table import ResultList
from wastebench.runs.storage import list_stored_runs

MARKUP = "[50%] <b>&_#$ {x}~^|"
RUN_NUMBERS = count()


@pytest.fixture(autouse=True)
def _use_mlflow_store(mlflow_store):
    pass


def create_run(model, right, seed=0, dataset="demo", *, params=None, augment="none", record=None, **fingerprint):
    """Stores synthetic predictions as a run of any entry, with no training."""
    result = create_scored_run(f"run{next(RUN_NUMBERS)}", dataset, seed, right)
    stored = RunRecord.read(directory := result.predictions.parents[2])
    fingerprint |= {
        "model": ComponentFingerprint(name=model, settings={"C": 1.0} | (params or {})),
        "augmentation": ComponentFingerprint(name=augment),
        "params": params or {},
    }
    fields = {"fingerprint": stored.fingerprint.model_copy(update=fingerprint), "self_reported": False}
    stored.model_copy(update=fields | (record or {})).write(directory)
    return result


def parse_table(markdown, title):
    """Returns the caption, and the rows as dictionaries."""
    section = next(text for text in markdown.replace("`", "").split("## ")[1:] if text.startswith(title))
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line.startswith("|")
    )
    return section.split("\n\n")[1], [dict(zip(header, row, strict=True)) for row in rows]


def test_the_summary_has_the_best_in_bold_and_holm_corrected_p_values():
    for model, right in (("base", 0.5), ("close", 0.56), ("best", 0.65)):
        create_run(model, right, record={"parameter_count": 2_230_000})
    comparisons = [wastebench.compare("base", name)[0].metrics["f1_macro"] for name in ("best", "close")]
    caption, rows = parse_table(wastebench.report(["best", "close"], summary=True, baseline="base"), "Summary")
    assert [row["Entry"] for row in rows] == ["base", "best", "close"]
    assert [row["demo: test Macro F1"] for row in rows[1:]] == [
        f"**{100 * comparisons[0].second:.1f}**",
        f"{100 * comparisons[1].second:.1f}",
    ]
    assert [row["Δ"] for row in rows] == ["", *(f"{100 * comparison.difference:+.1f}" for comparison in comparisons)]
    assert 0.001 < 2 * comparisons[0].p < comparisons[1].p
    assert [row["p"] for row in rows] == ["", f"{2 * comparisons[0].p:.3f}", f"{comparisons[1].p:.3f}"]
    assert rows[0]["Parameters"] == "2.23 M"
    for expected in ("paired permutation test", "Holm", "bootstrap", f"wastebench {metadata.version('wastebench')}"):
        assert expected in caption


def test_entries_of_one_model_get_a_column_per_factor(capsys):
    create_run("probe", 0.5)
    create_run("probe", 0.6, params={"C": 0.1})
    create_run("probe", 0.7, params={"C": 0.1}, augment="flips")
    create_run("other", 0.4, params={"depth": 3})
    assert main(["report", "--summary", "--name", "probe=Linear probe", "--columns", "accuracy"]) == 0
    _, rows = parse_table(capsys.readouterr().out, "Summary")
    assert list(rows[0]) == ["Entry", "C", "Augmentation", "demo: test Accuracy"]
    assert sorted(tuple(row.values())[:3] for row in rows) == [
        ("Linear probe", "0.1", "flips"),
        ("Linear probe", "0.1", "none"),
        ("Linear probe", "1.0", "none"),
        ("other depth=3", "1.0", "none"),
    ]


def test_f1_by_class_lies_within_its_interval():
    result = create_run("probe", 0.6)
    markdown = wastebench.report(summary=True)
    assert "**" not in markdown  # an entry without a competitor is not the best
    cells = markdown.rstrip().splitlines()[-1].split("|")[2:-1]
    for metrics, f1, interval in zip(result.per_class.values(), cells[::2], cells[1::2], strict=True):
        low, high = map(float, interval.split("–"))
        assert low < float(f1) == round(100 * metrics["f1"], 1) <= high


@pytest.mark.parametrize("options", [{}, {"summary": True, "columns": "f1_macro,training"}])
def test_a_column_of_times_has_one_processor(options):
    for model, hardware in (("a", "Xeon"), ("b", "Xeon"), ("c", "M4")):
        create_run(model, 0.5, record={"hardware": hardware, "train_seconds": 3.0})
    caption, rows = parse_table(wastebench.report(**options), "")
    assert {row["Entry"].strip("*"): row["Training"] for row in rows} == {"a": "3.0 s", "b": "3.0 s", "c": ""}
    assert "Timed on Xeon. Times from other hardware are omitted." in caption


def test_a_ranking_has_the_best_in_bold_and_not_the_local_entry():
    create_scored_run("my_tool", "compostnet", right=0.5)
    _, rows = parse_table(wastebench.report(), "compostnet: test")
    assert [row["#"] for row in rows if "**" in row["Entry"]] == ["1"]
    assert "my_tool" in [row["Entry"] for row in rows[1:]]


def test_a_learning_curve_ends_with_zero_shot_and_the_full_training_set(tmp_path):
    family = {"family": "siglip2"}
    draws = [create_run("siglip2-lr", 0.4, seed, shots=1, record=family) for seed in range(2)]
    create_run("siglip2-lr", 0.6, shots=5, record=family)
    full = create_run("siglip2-lr", 0.9, record=family)
    zero_shot = create_run("siglip2-zeroshot", 0.3, record=family)
    create_run("siglip2-svm", 0.2, record=family)
    markdown = wastebench.report("siglip2-lr", out=tmp_path)
    _, (row,) = parse_table(markdown, "Few-shot")
    assert row["0-shot Macro F1"] == f"{100 * zero_shot.metrics['f1_macro']:.1f}"
    assert row["1-shot Macro F1"].startswith(f"{50 * sum(draw.metrics['f1_macro'] for draw in draws):.1f} ± ")
    assert row["Full training set Macro F1"] == f"{100 * full.metrics['f1_macro']:.1f}"
    assert [row["Entry"] for row in parse_table(markdown, "demo")[1]] == ["siglip2-lr"]
    labels = re.findall(">([^<]+)</text>", (tmp_path / "report-learning-curve-demo-test.svg").read_text())
    assert {"0", "1", "5", "all", "siglip2-lr"} <= set(labels)


@pytest.mark.parametrize("summary", [False, True])
def test_transfer_results_name_the_training_dataset(summary):
    for source in ("taco@v1", "sekar@v2"):
        create_run("probe", 0.5, trained=TrainingRun(run_id="0" * 32, series=source, data=source))
    markdown = wastebench.report(summary=summary)
    assert "test, trained on taco@v1" in markdown
    assert "test, trained on sekar@v2" in markdown


@pytest.mark.parametrize("summary", [False, True])
def test_the_unaffected_score_stands_beside_the_whole(summary):
    create_run("probe", 0.9)
    (run,) = list_stored_runs()
    scores = run.record.scores["test"]
    scores.unaffected = scores.model_copy(update={"metrics": scores.metrics | {"f1_macro": 0.123}})
    run.record.write(run.directory)
    assert parse_table(wastebench.report(summary=summary), "")[1][0]["Unaffected F1"] == "12.3"
    assert wastebench.to_dataframe(build_results(run))["unaffected_f1_macro"].tolist() == [0.123]


def test_results_select_exactly_their_runs():
    first, second, _ = (create_scored_run("tool", seed=seed) for seed in range(3))
    other = create_scored_run("other", right=0.9)
    _, rows = parse_table(wastebench.report([[first, second], other], summary=True, baseline=other), "Summary")
    mean = 50 * (first.metrics["f1_macro"] + second.metrics["f1_macro"])
    assert [row["Entry"] for row in rows] == ["other", "tool"]
    assert rows[1]["demo: test Macro F1"].startswith(f"{mean:.1f} ± ")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "probe"}, "need --summary"),
        ({"summary": True, "columns": "f1"}, "--columns takes f1_macro"),
        ({"summary": True, "columns": "kappa", "baseline": "probe"}, "needs one of f1_macro, accuracy"),
        ({"summary": True, "names": {"prob": "x"}}, "Did you mean"),
        ({"summary": True, "baseline": "dinov2-svm"}, "no result on the report's test sets"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    create_run("probe", 0.5)
    with pytest.raises(WastebenchError, match=message):
        wastebench.report(**options)


def test_corruptions_are_one_table_with_a_mean():
    clean = create_run("probe", 1.0)
    (run,) = list_stored_runs()
    sample = Manifest.from_rows(run.read_manifest().splits["test"])
    write_file(run.directory / SAMPLE_FILE, sample.text.encode())
    labels = np.array(sample.split_labels["test"])
    for index, corruption in enumerate(CORRUPTIONS):
        predicted = np.where(np.arange(len(labels)) < 2 * index, (labels + 1) % len(sample.class_names), labels)
        write_file(
            get_corrupted_predictions_file(run.directory, corruption),
            Predictions(predicted).to_csv(sample, "test").encode(),
        )
    results = read_corruption_results([run])
    markdown = wastebench.report()
    assert markdown.count("## ") == 2
    _, rows = parse_table(markdown, "Corruptions")
    drops = [100 * (1 - result.metrics["f1_macro"]) for result in results]
    assert [float(row["Drop"]) for row in rows[1:]] == pytest.approx([*drops, np.mean(drops)], abs=0.051)
    assert rows[1]["p"] == "1.000"
    assert float(rows[-2]["p"]) == pytest.approx(len(drops) * results[-1].corruption.p["f1_macro"], abs=0.001)
    mean_row = repr(ResultList([clean, *results])).splitlines()[-2].split()
    assert (mean_row[0], mean_row[-1]) == ("mean", rows[-1]["Drop"])


@pytest.mark.slow
def test_a_large_summary_fits_the_page_and_keeps_names_as_text(tmp_path):
    write_class_directories(dataset := tmp_path / "images", {f"{MARKUP} {index}": 10 for index in range(9)})
    for index in range(9):
        create_run("probe" if index else "base", index / 9, dataset=dataset, params={"prompt": f"{MARKUP * 3}{index}"})
    create_run("probe", 0.3, dataset=dataset, shots=1)
    options = {"summary": True, "baseline": "base", "names": {"base": MARKUP}}
    html = wastebench.report(format="html", **options)
    assert "<b>&" not in html
    assert html.count("data:image/svg+xml;base64") == 2
    text = wastebench.report(format="latex", out=(paper := tmp_path / "paper"), **options)
    assert f"Version {metadata.version('wastebench')}" in (paper / "report-references.bib").read_text()
    assert b"/Subtype /Image" not in (paper / "report-confusion-images-test.pdf").read_bytes()
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex, to compile it")
    packages = re.search(r"\\usepackage\{.*\}", text)[0]
    (paper / "main.tex").write_text(
        rf"\documentclass{{article}}{packages}\begin{{document}}\input{{report}}\end{{document}}"
    )
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "main"], cwd=paper, capture_output=True, text=True, errors="replace", check=False
    )
    assert process.returncode == 0, process.stdout[-2000:]
    assert not re.findall("Overfull.*|Float too large.*", process.stdout)
