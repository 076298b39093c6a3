"""A suite's claims: their verdicts, and that the docs quote the suite's paper results."""

import json
import shutil

import pytest

import wastebench
from tests.helpers import REPOSITORY_ROOT, write_file
from wastebench.api.claims import decide_verdict, get_paper_figures
from wastebench.api.suite import read_suite
from wastebench.cli.evaluation import _format_figures
from wastebench.cli.main import main
from wastebench.runs.entry import make_entries
from wastebench.selection.entry_name import EntryName

SUITE = """
format = 2
datasets = ["demo"]
paper = [
    { model = "colour-rf", params = { trees = 20 }, accuracy = 60.0, megabytes = 2 },
    { model = "random", accuracy = 99.0, megabytes = 1 },
]
grid = [{ models = ["random"] }]
claim = [
    { says = "reached | <b>", entry = "colour-rf trees=20" },
    { says = "missed", entry = "random" },
    { says = "no figure", entry = "majority" },
    { says = "beats both", entry = "colour-rf trees=20", against = ["random", "majority"] },
    { says = "beats one", entry = "random", against = ["majority", "colour-rf trees=20"] },
    { says = "is worse", entry = "random", against = ["colour-rf trees=20"], lower = true },
    { says = "level", entry = "majority", against = ["majority +flips"] },
    { says = "smaller", entry = "colour-rf trees=20", against = ["random"], lower = true, measure = "megabytes" },
    { says = "elsewhere", entry = "random", untestable = "no images" },
]
"""
HOLDS, FAILS, INCONCLUSIVE = "holds", "doesn't hold", "can't be told here"


@pytest.mark.slow
def test_each_kind_of_claim_gets_its_verdict(mlflow_store, tmp_path, capsys):
    file = write_file(tmp_path / "s.toml", SUITE.encode())
    findings = {finding.claim.says: finding for finding in wastebench.check_claims(file, seeds=2)}
    assert [finding.verdict for finding in findings.values()] == [
        HOLDS,
        FAILS,
        INCONCLUSIVE,
        HOLDS,
        FAILS,
        HOLDS,
        INCONCLUSIVE,
        FAILS,
        INCONCLUSIVE,
    ]
    compared = wastebench.compare("colour-rf trees=20", "random")[0].metrics["accuracy"]
    assert findings["is worse"].interval == pytest.approx([100 * bound for bound in compared.interval])
    assert (findings["is worse"].p, findings["is worse"].seeds) == (compared.p, 2)
    assert main(["claims", str(file)]) == 0
    output = capsys.readouterr().out
    assert r"| reached \| \<b\> | 60.0 |" in output
    assert "| is worse | 99.0 against 60.0 |" in output
    assert "| elsewhere | 99.0 | no images |" in output
    assert len(wastebench.list_runs()) == 8


def test_a_submitted_entry_needs_no_images_and_a_failure_does_not_stop_other_claims(tmp_path, capsys):
    suite = """
    datasets = ["compostnet"]
    grid = [{ models = ["random"] }]
    claim = [
        { says = "drop", entry = "dinov2-svm", test_set = "littered", against_set = "test", lower = true },
        { says = "no drop", entry = "random", test_set = "littered", against_set = "test", lower = true },
        { says = "typo", entry = "random", test_set = "litered" },
    ]
    """
    assert (
        main(["claims", str(write_file(tmp_path / "s.toml", suite.encode())), "--json", "--repo", str(REPOSITORY_ROOT)])
        == 1
    )
    output = capsys.readouterr()
    assert [(finding["verdict"], finding["seeds"] > 2) for finding in json.loads(output.out)] == [
        (HOLDS, True),
        (INCONCLUSIVE, True),
        (INCONCLUSIVE, False),
    ]
    assert "compostnet has no test set 'litered'" in output.err


def test_losing_to_one_of_many_competitors_is_corrected_for_their_number():
    assert decide_verdict([-1], [0.03]) == FAILS
    assert decide_verdict([-1, 1], [0.03, 0.03]) == INCONCLUSIVE
    assert decide_verdict([1, 1], [0.03, 0.03]) == HOLDS


@pytest.mark.parametrize("name", ["marin2021", "patrizi2021", "nnamoko2022"])
def test_the_docs_give_every_claim_with_its_suites_figures(name):
    definition, _ = read_suite(name)
    page = (
        (REPOSITORY_ROOT / "docs/papers.md").read_text().partition(f"wastebench claims {name}")[2].partition("\n## ")[0]
    )
    rows = [line.split(" | ")[:2] for line in page.splitlines() if line.endswith("* |")]
    figures = [_format_figures(get_paper_figures(claim, definition.paper), claim.measure) for claim in definition.claim]
    assert all(figures)
    assert rows == [[f"| {claim.says}", figure] for claim, figure in zip(definition.claim, figures, strict=True)]
    for entry in {EntryName.parse(text).label for claim in definition.claim for text in (claim.entry, *claim.against)}:
        entry_name = EntryName.parse(entry)
        assert make_entries([entry_name.model], [entry_name.augment or "none"], entry_name.params)[0]


@pytest.mark.parametrize(
    ("measure", "field_name", "quantity"),
    [("megabytes", "model_size_bytes", "size"), ("hours", "train_seconds", "training time")],
)
def test_a_missing_cost_gives_no_verdict(checkout, tmp_path, capsys, measure, field_name, quantity):
    submissions = checkout / "leaderboard/submissions"
    for name in ("random", "colour-rf"):
        shutil.copytree(REPOSITORY_ROOT / "leaderboard/submissions" / name, submissions / name)
    metadata = json.loads((submissions / "colour-rf/submission.json").read_text())
    metadata["datasets"]["compostnet"]["runs"][0][field_name] = None
    (submissions / "colour-rf/submission.json").write_text(json.dumps(metadata))
    suite = f"""
    datasets = ["compostnet"]
    grid = [{{ models = ["random"] }}]
    claim = [{{ says = "cheaper", entry = "colour-rf", against = ["random"], lower = true, measure = "{measure}" }}]
    """
    assert main(["claims", str(write_file(tmp_path / "s.toml", suite.encode())), "--repo", str(checkout)]) == 0
    row = capsys.readouterr().out.splitlines()[-1]
    assert f"no {quantity} recorded for colour-rf" in row
    assert row.endswith(f"*{INCONCLUSIVE}* |")
