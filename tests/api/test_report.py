"""Reports in each format."""

import re
import shutil
import subprocess

import pytest

import wastebench
from tests.helpers import REPOSITORY_ROOT, create_scored_run, write_class_directories
from wastebench import WastebenchError
from wastebench.cli.main import main
from wastebench.leaderboard.checkout import Checkout
from wastebench.runs.record import RunRecord
from wastebench_plugins.baselines import Majority

SPECIAL_CHARACTERS = "50% <b>&_#$ {x}~^--\\"
HTML_INJECTION = "<img src=x onerror=alert(1)>"
WARNING = f"{HTML_INJECTION} `ガラス` {SPECIAL_CHARACTERS}"


def add_warning(run_directory, warning):
    RunRecord.read(run_directory).model_copy(update={"warnings": [warning]}).write(run_directory)


@pytest.fixture
def dataset_with_runs(mlflow_store, tmp_path):
    write_class_directories(
        directory := tmp_path / SPECIAL_CHARACTERS.replace("\\", ""), {HTML_INJECTION: 20, "a_b": 20}
    )
    for seed in range(2):
        create_scored_run("my_tool", "compostnet", seed, right=0.97)
        result = create_scored_run("my_tool", directory, seed, right=0.3)
    add_warning(result.predictions.parents[2], WARNING)
    return directory


def test_markdown_ranks_a_run_with_the_leaderboard_outside_a_clone(dataset_with_runs, capsys):
    assert main(["report", "my_tool", "--dataset", "compostnet"]) == 0
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ") and "`" in line]
    assert rows[0][:2] == ["| 1", "**`my_tool`**"]
    (submitted,) = (row for row in rows if row[1] == "`dinov2-svm` ✓")
    published = (REPOSITORY_ROOT / "leaderboard/README.md").read_text().replace("\N{NO-BREAK SPACE}", " ")
    assert f"**{submitted[2]}** | {submitted[3]} | {submitted[4]}" in published


def test_markdown_includes_warnings_and_can_omit_the_leaderboard(dataset_with_runs):
    assert f"**Warning:** `` my_tool: seed 1: {HTML_INJECTION} `ガラス`" in wastebench.report(
        datasets=[dataset_with_runs]
    )
    assert "✓" not in wastebench.report(leaderboard=False)


def test_out_must_agree_with_format():
    with pytest.raises(WastebenchError, match=r"neither a directory nor a \.tex file"):
        wastebench.report(format="latex", out="paper.md")


def test_every_citation_has_its_reference():
    keys = re.findall(r"^@\w+\{(\w+),", (REPOSITORY_ROOT / "leaderboard/references.bib").read_text(), re.MULTILINE)
    assert sorted(keys) == sorted([*Checkout(REPOSITORY_ROOT).settings["cite"], "wastebench"])


@pytest.mark.slow
def test_latex_compiles_with_its_figures_and_references(dataset_with_runs, tmp_path):
    text = wastebench.report(format="latex", out=(paper := tmp_path / "paper"))
    cited = {key for keys in re.findall(r"\\cite\{(.*?)\}", text) for key in keys.split(",")}
    assert {"patrizi2021backrep", "oquab2023dinov2"} <= cited
    assert set(re.findall(r"\{(\w+),\n", (paper / "report-references.bib").read_text())) == cited | {"wastebench"}
    assert (paper / "report-compostnet-test.pdf").read_bytes().startswith(b"%PDF")
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex, to compile it")
    packages = re.search(r"\\usepackage\{.*\}", text)[0]
    body = r"\input{report}\bibliographystyle{plain}\bibliography{report-references}"
    (paper / "main.tex").write_text(rf"\documentclass{{article}}{packages}\begin{{document}}{body}\end{{document}}")
    for command in (["pdflatex", "-halt-on-error"], ["bibtex"], ["pdflatex", "-halt-on-error"]):
        process = subprocess.run(
            [*command, "main"], cwd=paper, capture_output=True, text=True, errors="replace", check=False
        )
        assert process.returncode == 0, process.stdout[-2000:]


class WeightsFromPath(Majority):
    def __init__(self, seed: int, weights: str = ""):
        super().__init__(seed)


@pytest.mark.slow
def test_no_format_holds_an_absolute_path(mlflow_store, tmp_path, capsys):
    private_directory = tmp_path / "ann private"
    write_class_directories(private_directory / "images", {"a": 10, "b": 10})
    for version in ("v1", "v2"):
        params = {"weights": str(private_directory / version / "w.pt")}
        (result,) = wastebench.evaluate(WeightsFromPath, private_directory / "images", params=params)
    add_warning(result.predictions.parents[2], f"such as {private_directory}/images/a/1.png")
    capsys.readouterr()
    for name in ("md", "latex", "html"):
        text = wastebench.report(format=name, out=tmp_path / "reports" / name)
        assert f"weights=.../w.pt ({result.run_id[:8]}): such as .../1.png" in text
    assert "--dataset ./images --seeds 1" in text
    for file in (tmp_path / "reports").glob("*/*"):
        assert not re.search(rb"ann private|" + re.escape(tmp_path.name.encode()), file.read_bytes()), file
    error_count = round(result.n_test * (1 - result.metrics["accuracy"]))
    assert f"misclassified images: {error_count} of images@{result.dataset_version}." in capsys.readouterr().err
