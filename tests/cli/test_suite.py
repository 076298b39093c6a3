import pytest

import wastebench
from tests.helpers import write_file
from wastebench.cli.main import main

SUITE = """
datasets = ["demo"]
t_test = true
differences = ["Other images."]
paper = [{ model = "colour-rf", augment = "flips", params = { trees = 3 }, accuracy = 12.34 }]
[[grid]]
models = ["colour-rf"]
augments = ["none", "flips"]
params = { trees = [3, 4] }
seeds = 2
"""


@pytest.mark.slow
def test_a_suite_file_shows_the_paper_only_where_it_matches(mlflow_store, tmp_path, capsys):
    assert main(["suite", str(write_file(tmp_path / "s.toml", SUITE.encode()))]) == 0
    output = capsys.readouterr().out
    assert [line.split("  ")[0] for line in output.splitlines() if "12.34" in line] == ["colour-rf trees=3 +flips"]
    assert output.count("none    flips") == 2
    assert "Other images." in output


def test_an_unknown_key_is_rejected(tmp_path):
    with pytest.raises(wastebench.WastebenchError, match=r"grid\.0\.seed: Extra"):
        wastebench.suite(write_file(tmp_path / "s.toml", SUITE.replace("seeds", "seed").encode()))
