from math import prod

import pytest

import wastebench
from tests.helpers import write_file
from wastebench.api.suite import Grid, compute_student_p, describe_grid, read_suite
from wastebench.runs.entry import make_entries


@pytest.mark.parametrize("name", ["marin2021", "patrizi2021", "nnamoko2022"])
def test_built_in_suites_name_existing_models_and_parameters(name):
    definition, _ = read_suite(name)
    for grid in definition.grid + definition.quick:
        axes = [grid.models, grid.augments, *(value for value in grid.params.values() if isinstance(value, list))]
        assert len(make_entries(grid.models, grid.augments, grid.params)[0]) == prod(map(len, axes))
    assert {figure.model for figure in definition.paper} <= {model for grid in definition.grid for model in grid.models}


@pytest.mark.slow
def test_a_list_in_a_grid_is_a_sweep_axis(mlflow_store, tmp_path):
    text = b'datasets = ["demo"]\ngrid = [{ models = ["colour-rf"], params = { trees = [2, 3] } }]'
    report = wastebench.suite(write_file(tmp_path / "suite.toml", text))
    assert [result.params for result in report.results] == [{"trees": 2}, {"trees": 3}]


def test_the_description_of_a_quick_grid_omits_credentials():
    grid = Grid(models=["remote"], params={"api_key": "example-credential", "size": 8})
    assert describe_grid(grid) == "remote: all images, seeds=1, size=8"


def test_students_t_test_needs_variance_in_both_samples():
    assert compute_student_p([0.9, 0.9], [0.8, 0.7]) is None
    assert compute_student_p([0.9], [0.8]) is None
