"""Results in a notebook: as a data frame, and as a table."""

import pytest

import wastebench
from tests.helpers import create_scored_run
from wastebench import WastebenchError
from wastebench.api.suite import SuiteReport
from wastebench.cli.printing import print_results
from wastebench.runs.result_table import ResultList


@pytest.fixture
def results(mlflow_store):
    return [create_scored_run("first", right=0.4), create_scored_run("second", right=0.9)]


def test_results_have_a_column_per_metric_and_parameter(results):
    results[1] = results[1].model_copy(update={"params": {"seed": 7}, "shots": 5, "val_metrics": {"accuracy": 0.5}})
    frame = wastebench.to_dataframe(results)
    assert frame["f1_macro"].tolist() == [result.metrics["f1_macro"] for result in results]
    assert frame.loc[1, ["seed", "param_seed", "shots", "val_accuracy"]].tolist() == [0, 7, 5, 0.5]
    assert frame.loc[0, ["param_seed", "shots"]].isna().all()
    assert frame.equals(wastebench.to_dataframe(SuiteReport("", results, {}, [], [], [], [])))


def test_listed_runs_and_comparisons_agree_with_the_results(results):
    columns = ["run_id", "entry", "test_set", "accuracy"]
    expected = wastebench.to_dataframe(results)[columns]
    assert wastebench.to_dataframe(wastebench.list_runs()[::-1])[columns].equals(expected)
    row = wastebench.to_dataframe(wastebench.compare("first", "second")).set_index("metric").loc["accuracy"]
    assert [row["first"], row["second"]] == pytest.approx(expected["accuracy"].tolist())
    assert row["interval_low"] < row["difference"] < row["interval_high"]


def test_empty_and_invalid_input():
    assert wastebench.to_dataframe([]).empty
    with pytest.raises(WastebenchError, match="not a str"):
        wastebench.to_dataframe("first")


def test_a_result_list_displays_as_the_commands_table(results, capsys):
    scored = wastebench.score(results[0].predictions, "demo")
    assert isinstance(scored, list)
    print_results(scored)
    assert capsys.readouterr().out == f"{scored!r}\n"
    html = ResultList([results[0].model_copy(update={"entry": "<script>"})])._repr_html_()
    assert "<td>&lt;script&gt;" in html
    assert repr(ResultList()) == "[]"
