"""The entry point of the `wastebench` command. It prints an error as one line and returns an exit status."""

import io
import os
import signal
import sys
from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any, NoReturn

from ..utils.errors import WastebenchError, truncate_message
from ..utils.paths import translate_disk_full_error
from ..utils.process_setup import tune_garbage_collector
from . import datasets, evaluation, leaderboard, plugins, runs, saved_models, train


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {truncate_message(message)}. See `{self.prog} --help`.\n")


class VersionAction(Action):
    def __call__(self, parser: ArgumentParser, namespace: Namespace, *_: Any) -> None:
        from importlib.metadata import version

        print(f"wastebench {version('wastebench')}")
        parser.exit()


def build_parser() -> Parser:
    parser = Parser(
        prog="wastebench",
        description="A benchmark for waste image classification.",
        epilog="First run: wastebench evaluate --model random --model colour-rf --dataset demo",
    )
    parser.add_argument("--version", action=VersionAction, nargs=0, default=SUPPRESS, help="print the version")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in (evaluation, train, runs, saved_models, datasets, plugins, leaderboard):
        module.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(build_parser().parse_args(argv))
    tune_garbage_collector()

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the terminal can't encode
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with translate_disk_full_error():
            arguments.pop("handler")(**arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # avoids another error at exit
        return 141
    except (WastebenchError, OSError) as error:
        print(f"error: {truncate_message(str(error))}", file=sys.stderr)
        return 1
    return 0
