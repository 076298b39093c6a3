"""A clone of the wastebench repository, which holds the submissions and the leaderboard page."""

import shutil
import subprocess
import tomllib
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from ..datasets.manifest import Manifest
from ..plugin_api.specs import DatasetSpec
from ..utils.errors import WastebenchError, format_suggestion
from .submission import BASELINE


@dataclass(frozen=True)
class Checkout:
    root: Path
    prefix: str = ""  # of the directory names, when `root` is site-packages

    @classmethod
    def find(cls, repo: str | Path | None = None) -> Self:
        """Returns the checkout at `repo`, or else the one that contains the working directory."""
        start = Path(repo).expanduser().resolve() if repo else Path.cwd()
        for directory in (start, *([] if repo else start.parents)):
            if (directory / "leaderboard").is_dir() and any(directory.glob("datasets/*/manifest.csv")):
                return cls(directory)
        raise WastebenchError(
            f"{start} is not in a checkout of wastebench. Fork its repository, `git clone` your fork, "
            "then run this there or pass --repo PATH."
        )

    @classmethod
    def find_or_installed(cls, repo: str | Path | None = None) -> Self:
        """Like `find`, but outside a clone returns the leaderboard data that was installed with wastebench."""
        try:
            return cls.find(repo)
        except WastebenchError:
            if repo:
                raise
        directory = Path(import_module("wastebench_leaderboard").__path__[0])
        return cls(directory.parent, directory.name.removesuffix("leaderboard"))

    @property
    def datasets_directory(self) -> Path:
        return self.root / f"{self.prefix}datasets"

    @property
    def suites_directory(self) -> Path:
        """Only a clone has it."""
        return self.root / "plugins/suites"

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The contents of page.toml."""
        file = self.leaderboard / "page.toml"
        return tomllib.loads(file.read_text(encoding="utf-8")) if file.exists() else {}

    @property
    def baselines(self) -> list[str]:
        return self.settings.get("baselines", [BASELINE])

    @property
    def leaderboard(self) -> Path:
        return self.root / f"{self.prefix}leaderboard"

    @property
    def submissions(self) -> Path:
        return self.leaderboard / "submissions"

    @cached_property
    def datasets(self) -> dict[str, tuple[DatasetSpec, Manifest]]:
        """The datasets that have a test set, by name, with the default datasets first."""
        specs = [DatasetSpec.from_folder(file.parent) for file in self.datasets_directory.glob("*/manifest.csv")]
        ordered = [
            (spec, Manifest.read(spec.manifest))
            for spec in sorted(specs, key=lambda spec: (not spec.default, spec.name))
        ]
        return {spec.name: (spec, manifest) for spec, manifest in ordered if manifest.test_sets}

    def describe_test_set(self, dataset: str, test_set: str) -> str:
        """Returns the test set's sentences in page.toml, or else its dataset's description."""
        default = self.datasets[dataset][0].description if dataset in self.datasets else ""
        return str(self.settings.get("test_sets", {}).get(f"{dataset}/{test_set}", default))

    def find_submission(self, name: str) -> Path:
        names = [directory.name for directory in self.submissions.glob("*")]
        if name not in names:
            raise WastebenchError(f"There is no submission {name!r}.{format_suggestion(name, names)}")
        return self.submissions / name

    def find_release(self, name: str, digest: str) -> tuple[DatasetSpec, Manifest] | None:
        """Returns the release of dataset `name` whose manifest has `digest`."""
        return next((pair for pair in self.releases.get(name, ()) if pair[1].digest == digest), None)

    @cached_property
    def releases(self) -> dict[str, list[tuple[DatasetSpec, Manifest]]]:
        """All releases of each dataset, with the current release first."""
        return {
            name: [(spec, manifest), *((older, Manifest.read(older.manifest)) for older in spec.releases()[1:])]
            for name, (spec, manifest) in self.datasets.items()
        }

    def run_git(self, *arguments: str) -> bytes | None:
        """Returns git's stdout, or None if it fails or is not installed."""
        if not shutil.which("git"):
            return None
        process = subprocess.run(["git", *arguments], cwd=self.root, capture_output=True, check=False)
        return None if process.returncode else process.stdout

    def is_uncommitted(self, directory: Path) -> bool:
        """Whether `directory` is absent from HEAD, and so belongs to this clone's user."""
        return self.run_git("ls-tree", "HEAD", "--", directory.relative_to(self.root).as_posix()) == b""
