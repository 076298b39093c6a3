"""Options that several commands share. A command's options are the keywords of its API function."""

from collections.abc import Callable, Iterable
from typing import Any

from ..utils.errors import WastebenchError

SHARED_OPTIONS: dict[str, dict[str, Any]] = {
    "--param": {"dest": "params", "metavar": "KEY=VALUE", "repeatable": True},
    "--dataset": {"metavar": "NAME|PATH"},
    "--split": {"choices": ["test", "val"], "default": "test"},
    "--force": {"action": "store_true", "help": "train again even if a finished run with the same fingerprint exists"},
    "--jobs": {"type": int, "metavar": "N", "help": "concurrent runs, which divide the cores among them (default: 1)"},
    "--cluster": {"metavar": "ADDRESS", "help": "run on the Ray cluster that this machine is in: HOST:PORT or auto"},
    "--gpus": {"type": float, "default": 0, "metavar": "N", "help": "GPUs per run with --cluster; may be a fraction"},
    "--test-share": {"type": float, "metavar": "FRACTION", "help": "test fraction if no split is given (default: 0.2)"},
    "--skip-unreadable": {
        "action": "store_true",
        "help": "list corrupt images and unreadable annotation files, and continue without them",
    },
    "--group-by": {
        "metavar": "HOW",
        "help": "which images must stay in one split: auto (default), none, name, time, folder, top-folder, likeness, "
        "a column name, or a regular expression whose groups are matched against paths",
    },
    "--folds": {"type": int, "metavar": "N", "help": "grouped N-fold cross-validation, which tests every image once"},
    "--map": {
        "dest": "mapping",
        "metavar": "FROM=TO",
        "repeatable": True,
        "help": "merge or rename a class, or drop it with an empty TO. A table with the columns from and to gives many "
        "pairs, and a COCO file maps its categories to their supercategories",
    },
    "--extra-train": {
        "metavar": "NAME|PATH",
        "repeatable": True,
        "help": "add a dataset's images to the training set only; --map FROM=TO matches its classes to yours",
    },
    "--unlabeled": {"metavar": "DIR", "help": "images without labels, for models that can learn from them"},
    "--accuracy": {
        "type": float,
        "metavar": "A",
        "help": "abstain (`unsure`) as needed to reach this accuracy on the other images with 90%% confidence, "
        "e.g. 0.95",
    },
    "--trust": {
        "action": "store_true",
        "help": "load a run from another data directory even if it holds pickles, which can execute any code",
    },
    "--overwrite": {"action": "store_true", "help": "let --out replace a file that wastebench didn't write as it is"},
    "--json": {"action": "store_true", "dest": "as_json", "help": "print JSON instead of a table"},
    "--repo": {"metavar": "PATH", "help": "the wastebench clone that holds the leaderboard (default: the current one)"},
}

# Why a command takes the dataset options, for its --help.
READS_DATASET = "How a custom dataset is read and split. --folds and --map also apply to a registered dataset."
SELECTS_RUNS = "A dataset read with other options is another dataset. Repeat those of `evaluate` to select its runs."


def make_option_adder(parser: Any) -> Callable[..., None]:
    """Returns `parser.add_argument`, with the defaults of SHARED_OPTIONS and a `repeatable` keyword."""

    def add_option(name: str, **settings: Any) -> None:
        settings = SHARED_OPTIONS.get(name, {}) | settings
        if settings.pop("repeatable", False):
            settings |= {"action": "append", "default": [], "help": f"{settings['help']}; repeatable"}
        parser.add_argument(name, **settings)

    return add_option


def add_command(
    commands: Any, name: str, handler: Callable[..., None], summary: str, dataset_options_help: str = ""
) -> Callable[..., None]:
    """Adds a subcommand, with the dataset options if `dataset_options_help` is given, and returns its option adder."""
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(handler=handler)
    if dataset_options_help:
        add_dataset_option = make_option_adder(parser.add_argument_group("dataset options", dataset_options_help))
        for option in ("--test-share", "--skip-unreadable", "--group-by", "--folds", "--map"):
            add_dataset_option(option)
    return make_option_adder(parser)


def add_command_group(commands: Any, name: str, summary: str) -> Any:
    return commands.add_parser(name, help=summary, description=summary).add_subparsers(metavar="COMMAND", required=True)


def parse_params(pairs: Iterable[str]) -> dict[str, str]:
    params: dict[str, str] = {}
    for pair in pairs:
        name, separator, value = pair.partition("=")
        if not separator or not name:
            raise WastebenchError(f"--param must be KEY=VALUE, not {pair!r}.")
        if params.setdefault(name, value) != value:
            raise WastebenchError(f"--param {name} is given twice. To sweep over both values, write {name}=A,B.")
    return params
