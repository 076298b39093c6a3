"""No byte of the data directory, the checkout or the output holds a model's credential."""

import json
import shutil
import sys

import numpy as np
import pytest

import wastebench
from tests.helpers import REPOSITORY_ROOT, create_scored_run, list_mlflow_runs, make_noise_image, write_file
from wastebench import Secret, WastebenchError
from wastebench.cli.main import main
from wastebench.runs.entry import make_entries
from wastebench.runs.storage import list_stored_runs
from wastebench.tracking.tracker import Tracker
from wastebench.utils import credentials

MARKER = "MadeUp7"  # in every credential
PARAMS = {
    "account": f"one{MARKER}-valid",
    "api_key": f"two{MARKER}-valid",
    "endpoint": f"https://three{MARKER}@example.invalid/v1?size=2&access_token=four{MARKER}-valid",
    "headers": json.dumps({"Authorization": f"Bearer five{MARKER}-valid", "Accept": "json"}),
}
ENTRY = (
    "remote endpoint=https://REDACTED@example.invalid/v1?size=2&access_token=REDACTED "
    'headers={"Authorization": "Bearer REDACTED", "Accept": "json"}'
)


@pytest.fixture(autouse=True)
def remote_plugin(install_plugin, monkeypatch):
    monkeypatch.setattr(credentials, "_known_credentials", set())
    yield install_plugin("remote_model")
    sys.modules.pop("remote_model", None)


def find_leaks(directory):
    return [file for file in directory.rglob("*") if file.is_file() and MARKER.encode() in file.read_bytes()]


def export_secrets(monkeypatch, **overrides):
    for name, value in (PARAMS | overrides).items():
        monkeypatch.setenv(f"WASTEBENCH_SECRET_{name.upper()}", value)


def make_entry(model="remote", **params):
    (entry,), _ = make_entries([model], ["none"], params)
    return entry


@pytest.mark.slow
def test_workflow_stores_and_prints_no_credential(
    mlflow_store, checkout, synthetic_compostnet, tmp_path, monkeypatch, capfd
):
    results = wastebench.evaluate("remote", synthetic_compostnet, params=PARAMS, seeds=3)
    assert {result.entry for result in results} == {ENTRY}
    code_url = f"https://six{MARKER}@example.invalid/code?token=seven{MARKER}"
    submission = wastebench.submit("remote", params=PARAMS, repo=checkout, code_url=code_url)
    assert json.loads((submission / "submission.json").read_bytes())["code_url"] == "https://example.invalid/code"
    wastebench.report("remote", out=tmp_path / "report.html", leaderboard=False)
    assert main(["runs", "--json"]) == 0

    image = write_file(tmp_path / "image.png", make_noise_image(0))
    with pytest.raises(WastebenchError, match="WASTEBENCH_SECRET_API_KEY"):
        wastebench.predict("remote", image)
    with pytest.raises(WastebenchError, match="WASTEBENCH_SECRET_ENDPOINT"):
        wastebench.rerun(submission.name, checkout)
    export_secrets(monkeypatch, api_key=f"rotated{MARKER}-valid")
    assert len(wastebench.predict("remote", image)) == 1
    assert wastebench.rerun(submission.name, checkout, reuse=True)
    assert len(list_stored_runs()) == len(list_mlflow_runs()) == 3

    output = "".join(capfd.readouterr())
    assert "printed REDACTED REDACTED" in output
    assert MARKER not in output
    assert find_leaks(tmp_path) == []


@pytest.mark.parametrize("failure", ["raise", "exit"])
def test_failed_run_logs_no_credential(mlflow_store, data_directory, capfd, failure):
    flags = [f"--param={name}={value}" for name, value in (PARAMS | {"failure": failure}).items()]
    assert main(["evaluate", "--model", "remote", "--dataset", "demo", *flags]) == 1
    assert MARKER not in "".join(capfd.readouterr())
    assert "native ***" in next(data_directory.rglob("log.txt")).read_text()
    assert find_leaks(data_directory) == []


def test_notebook_class_is_stored_without_its_default_credential(mlflow_store, data_directory, tmp_path, monkeypatch):
    class Notebook:
        def __init__(self, seed: int, api_key: str = PARAMS["api_key"]):
            self.api_key = api_key

        def fit(self, train, val, run):
            self.class_count = len(run.class_names)

        def predict_proba(self, images):
            assert self.api_key.endswith("-valid")
            return np.eye(self.class_count)[[0] * len(images)]

        def save(self, directory):
            (directory / "class_count").write_text(str(self.class_count))

        @classmethod
        def load(cls, directory):
            model = cls(0)
            model.class_count = int((directory / "class_count").read_text())
            return model

    result, *_ = wastebench.evaluate(Notebook, "demo")
    assert find_leaks(data_directory) == []
    export_secrets(monkeypatch)
    assert len(wastebench.predict(result.run_id, write_file(tmp_path / "image.png", make_noise_image(0)))) == 1


def test_fingerprint_ignores_only_the_credentials(monkeypatch):
    expected = make_entry(**PARAMS).model_component.fingerprint
    rotated = {name: value.replace(MARKER, "Rotated8") for name, value in PARAMS.items()}
    assert make_entry(**rotated | {"account": Secret("another")}).model_component.fingerprint == expected
    assert make_entry(**PARAMS, max_tokens="9").model_component.fingerprint != expected
    assert make_entry().model_component.fingerprint == make_entry(account="a", api_key="b").model_component.fingerprint
    export_secrets(monkeypatch)
    monkeypatch.setenv("REMOTE_ACCOUNT", "declared-variable")
    assert make_entry().model_component.fingerprint == expected
    assert make_entry().build(0).account.get_secret_value() == "declared-variable"
    assert make_entry(account="explicit").build(0).account.get_secret_value() == "explicit"


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"api_key": [f"a{MARKER}", f"b{MARKER}"]}, "differ only in a credential"),
        ({"headers": f'{{"api_key": "{MARKER}", '}, "--param headers takes"),
        ({"endpoint": "https://REDACTED@another.invalid"}, "must match"),
    ],
)
def test_invalid_parameter_is_rejected_without_its_credential(monkeypatch, params, message):
    export_secrets(monkeypatch)
    with pytest.raises(WastebenchError, match=message) as error:
        make_entry(**params)
    assert MARKER not in str(error.value)


def test_models_lists_variables_and_no_default_credential(remote_plugin, capfd):
    source = remote_plugin.read_text()
    assert 'api_key: str = ""' in source
    remote_plugin.write_text(source.replace('api_key: str = ""', f'api_key: str = "{MARKER}"'))
    assert main(["models", "remote"]) == main(["models", "--json"]) == 0
    output = capfd.readouterr().out
    assert "$REMOTE_ACCOUNT or $WASTEBENCH_SECRET_ACCOUNT" in output
    assert MARKER not in output


def test_earlier_run_with_a_credential_is_redacted_on_reading(mlflow_store, data_directory, checkout, capfd):
    for seed in range(3):
        create_scored_run("earlier", "trashnet", seed)
    for file in data_directory.glob("runs/*/*/artifacts/result.json"):
        record = json.loads(file.read_bytes())
        record["fingerprint"]["params"] = record["fingerprint"]["model"]["settings"] = {"api_key": PARAMS["api_key"]}
        file.write_text(json.dumps(record | {"format": 2, "code_url": PARAMS["endpoint"]}))
    assert main(["runs", "--json"]) == 0
    submission = wastebench.submit("earlier", params={"api_key": PARAMS["api_key"]}, repo=checkout)
    assert submission.name == "earlier"
    assert MARKER not in wastebench.report("earlier", leaderboard=False) + "".join(capfd.readouterr())
    assert find_leaks(checkout) == []
    for run in list_mlflow_runs():
        Tracker().client.delete_run(run.info.run_id)
    for run in list_stored_runs():
        Tracker().log_finished_run(run)
    assert len(list_mlflow_runs()) == 3
    assert set(find_leaks(data_directory)) == set(data_directory.glob("runs/*/*/artifacts/result.json"))


@pytest.mark.parametrize(
    "fields",
    [
        {"params": {"api_key": MARKER}},
        {"params": {"client": {"endpoint": PARAMS["endpoint"]}}},
        {"code_url": f"https://example.invalid/code?token={MARKER}"},
    ],
)
def test_check_rejects_a_submission_with_a_credential(checkout, capfd, fields):
    directory = shutil.copytree(
        REPOSITORY_ROOT / "leaderboard/submissions/random", checkout / "leaderboard/submissions/random"
    )
    file = directory / "submission.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | fields))
    assert main(["leaderboard", "--check", "--repo", str(checkout)]) == 1
    output = "".join(capfd.readouterr())
    assert f"{next(iter(fields))} holds a credential" in output
    assert MARKER not in output
