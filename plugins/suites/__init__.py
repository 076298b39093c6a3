"""Registers the suites that reproduce the three papers' experiments."""

from pathlib import Path

from wastebench import SuiteSpec, hookimpl


@hookimpl
def wastebench_suites() -> list[SuiteSpec]:
    return [SuiteSpec(file.stem, file) for file in sorted(Path(__file__).parent.glob("*.toml"))]
