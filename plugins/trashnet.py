"""Registers TrashNet as a separate plugin, which is all that a third party's dataset needs."""

from wastebench import DatasetSpec, hookimpl

from .published import load_bundled_dataset


@hookimpl
def wastebench_datasets() -> list[DatasetSpec]:
    return [load_bundled_dataset("trashnet")]
