import math

import numpy as np
import pytest

from wastebench.cache.cost import Cost
from wastebench.execution.trial import Trial, list_convergence_warnings


@pytest.mark.parametrize(("loss", "is_stalled"), [(math.log(4), True), (1.0, False), (30.0, False)])
def test_final_loss_at_the_class_prior_gets_a_warning(loss, is_stalled):
    assert bool(list_convergence_warnings([34, loss], np.arange(4))) == is_stalled


def test_trial_round_trips_through_its_file(tmp_path):
    probabilities = {"val": np.eye(2), "file": np.full((3, 2), 0.5)}  # `file` is also a parameter of np.savez
    trial = Trial(probabilities, Cost(2, 1, 0), 10, {"val": 3.5, "file": 4.5}, 0.1, None, "weights", ["warning"])
    trial.write(tmp_path / "trial.npz")
    loaded = Trial.read(tmp_path / "trial.npz")
    np.testing.assert_equal(vars(loaded), vars(trial))
    assert loaded.cost.shared_cores
