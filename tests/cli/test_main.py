import subprocess
import sys

import pytest
from PIL import Image

import wastebench
from wastebench.cli.main import build_parser, main
from wastebench.datasets.demo import CLASSES
from wastebench.utils import process_setup
from wastebench.utils.drawing import TILE_SIZE


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate --model dinov2-smv", "Did you mean 'dinov2-svm'?"),
        ("evaluate --model random --dataset sekr", "Did you mean 'sekar'?"),
        ("evaluate --model random --augment flip", "Did you mean 'flips'?"),
        ("evaluate --model random --dataset ./nowhere", "nowhere"),
        ("evaluate --model random --dataset backgrounds", "needs train and val"),
        ("evaluate --model random --dataset sekar --test-share 0.2", "--test-share"),
        ("evaluate --model random --seeds 0", "--seeds must be from 1 to 1,000, not 0"),
        ("evaluate --model colour-rf --param tree=5", "Did you mean 'trees'?"),
        ("evaluate --model colour-rf --param trees=many", "takes int, not 'many'"),
        ("evaluate --model colour-rf --param trees", "KEY=VALUE"),
        ("evaluate --model resnet50-nn --param scheme=thawed", "frozen|finetune|staged"),
        ("evaluate --model resnet50-svm --param C=nan", "finite"),
        ("datasets fetch sekar --from nowhere", "nowhere"),
        ("datasets verify sekar", "datasets fetch sekar"),
        ("score nothing.csv --dataset sekar", "Can't read nothing.csv"),
        ("suite marin", "Did you mean 'marin2021'?"),
        ("submit --model random", "git clone"),
        ("plugin new ../up", "not a plugin name"),
        ("plugin new json", "Python module"),
    ],
)
def test_a_usage_error_is_one_line(command, message, capsys):
    assert main(command.split()) == 1
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert message in output.err


def test_listing_models_imports_no_framework_and_disables_telemetry():
    script = "import os, sys; from wastebench.cli.main import main; main(['models']); print(*sys.modules, *os.environ)"
    tokens = set(subprocess.check_output([sys.executable, "-c", script], text=True, env={}).split())
    assert tokens >= {"dinov2", "svm", "backrep+plain", *process_setup.TELEMETRY_OPT_OUT}
    assert not tokens & {"tensorflow", "keras", "mlflow", "sklearn", "datasets", "cv2", "openvino", "pydantic"}


def test_every_public_name_loads():
    assert all(getattr(wastebench, name) is not None for name in wastebench.__all__)
    assert not [name for name in wastebench.__all__ if isinstance(getattr(wastebench, name), type(sys))]


def list_parsers(parser):
    subparsers = [action for action in parser._actions if isinstance(action.choices, dict)]
    return [
        parser,
        *(nested for action in subparsers for child in action.choices.values() for nested in list_parsers(child)),
    ]


def test_help_explains_every_option():
    parsers = list_parsers(build_parser())
    unexplained = [
        f"{parser.prog} {action.dest}"
        for parser in parsers
        for action in parser._actions
        if not action.help and not isinstance(action.choices, dict)
    ]
    assert unexplained == []
    assert all(parser.prog in parser.format_help() for parser in parsers)


def test_models_explains_each_parameter(capsys):
    assert main(["models", "mobilenetv2-lr"]) == 0
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("C "))
    assert "regulari" in row


def test_datasets_list_names_the_defaults(capsys):
    assert main(["datasets", "list"]) == 0
    rows = capsys.readouterr().out.splitlines()
    assert [row.split()[0] for row in rows if "(default)" in row] == ["compostnet", "marine", "sekar"]


def test_datasets_show_draws_a_row_per_class(tmp_path):
    assert main(["datasets", "show", "demo", "--augment", "flips", "--out", "sheet.png"]) == 0
    with Image.open(tmp_path / "cwd/sheet.png") as sheet:
        assert sheet.height // TILE_SIZE == len(CLASSES) + 1  # the title and captions add up to one more row
        assert len(sheet.getcolors(2**24)) > 1000
