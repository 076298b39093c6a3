"""Registers the benchmark's datasets."""

from importlib import import_module
from pathlib import Path

from wastebench import DatasetSpec, hookimpl


def load_bundled_dataset(name: str) -> DatasetSpec:
    """Returns the spec of the dataset `name`, whose manifest is in the wheel."""
    return DatasetSpec.from_folder(Path(import_module("wastebench_datasets").__path__[0]) / name)


@hookimpl
def wastebench_datasets() -> list[DatasetSpec]:
    names = ("marine", "compostnet", "sekar", "realwaste", "warp", "wild", "marine-objects", "backgrounds")
    return [load_bundled_dataset(name) for name in names]
