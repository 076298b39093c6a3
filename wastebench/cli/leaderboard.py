"""The commands `submit` and `leaderboard`."""

import shlex
from typing import Any, Literal

import wastebench

from ..utils.errors import WastebenchError
from .options import add_command, parse_params


def add_commands(commands: Any) -> None:
    add = add_command(commands, "submit", run_submit, "write finished runs into leaderboard/submissions/")
    add("--model", required=True, metavar="NAME", help="the model, entry or run id to submit")
    add("--augment", metavar="NAME", help="select the model's runs with this augmentation")
    add("--param", help="select the model's runs with this parameter value")
    add("--dataset", dest="datasets", repeatable=True, metavar="NAME", help="default: each published one that has runs")
    add("--name", help="the submission's directory name (default: from the entry)")
    add("--author", help="the name to credit (default: git's user.name)")
    add("--code-url", metavar="URL", help="where maintainers can get the model's code, to rerun it")
    add("--pretraining", metavar="TEXT", help="the data that the weights were pretrained on, or none")
    add("--repo")

    add = add_command(commands, "leaderboard", run_leaderboard, "verify the submissions and regenerate the leaderboard")
    add("--check", action="store_true", help="write nothing, and fail if a generated file is out of date")
    add("--submissions-only", action="store_true", help="verify the submissions, and skip the generated files")
    add("--base", metavar="REVISION|PATH", help="reject changes to the submissions that exist at this base")
    add("--approved", action="store_true", help="for maintainers: allow those changes, except removing the baseline")
    add(
        "--rerun",
        repeatable=True,
        metavar="SUBMISSION",
        help="for maintainers: train a submission again, and record it as verified if the scores agree",
    )
    add("--dataset", dest="datasets", repeatable=True, metavar="NAME", help="with --rerun: rerun only this dataset")
    add("--reuse", action="store_true", help="with --rerun: use finished local runs instead of training again")
    add(
        "--measure",
        choices=["latency", "export", "all"],
        help="for maintainers: measure the verified submissions' latency on idle cores, or their exported size",
    )
    add("--submission", dest="submissions", repeatable=True, metavar="NAME", help="with --measure: only this one")
    add("--force", help="with --measure: replace existing measurements")
    add("--repo")


def run_submit(params: list[str], **options: Any) -> None:
    directory = wastebench.submit(params=parse_params(params), **options)
    print(f"""Wrote {directory}. To open a pull request:
  cd {shlex.quote(str(directory.parents[2]))}
  git switch -c submit-{directory.name}
  git add leaderboard/submissions/{directory.name}
  git commit -m "Submit {directory.name}"
  git push -u origin HEAD""")


def run_leaderboard(
    rerun: list[str],
    datasets: list[str],
    reuse: bool,
    measure: Literal["latency", "export", "all"] | None,
    submissions: list[str],
    force: bool,
    **options: Any,
) -> None:
    if options["check"] and (rerun or measure):
        raise WastebenchError("--check writes nothing, so it can't be combined with --rerun or --measure.")
    if (reuse or datasets) and not rerun:
        raise WastebenchError("--reuse and --dataset need --rerun.")
    if (submissions or force) and not measure:
        raise WastebenchError("--submission and --force need --measure.")
    for name in rerun:
        lines = wastebench.rerun(name, options["repo"], datasets=datasets, reuse=reuse)
        print("\n  ".join([f"The rerun of {name} agrees, so it is recorded as verified:", *lines]))
    if measure:
        wastebench.measure_submissions(measure, submissions, options["repo"], force=force)
    count = wastebench.build_leaderboard(**options)
    page_status = "" if options["submissions_only"] else "; leaderboard/README.md is up to date"
    print(f"{count} submissions verified{page_status}")
