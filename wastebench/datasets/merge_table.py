"""`test --merge TABLE`: merges the same classes in a model and in a dataset, to score a coarser level of labels."""

from pathlib import Path

from ..utils.errors import WastebenchError
from ..utils.tables import read_table
from .dataset import Dataset


def read_merge_table(table: str | Path, dataset: Dataset) -> dict[str, str]:
    """Returns the merged class of each class in `table`: a path, or else the name of a file that `dataset` ships."""
    spec = dataset.spec or dataset.parent_spec
    candidates = [Path(table).expanduser(), *([spec.manifest.parent / table] if spec else [])]
    if (file := next((candidate for candidate in candidates if candidate.is_file()), None)) is None:
        raise WastebenchError(f"--merge must be MODEL_CLASS=CLASS or an existing table, not {str(table)!r}.")
    columns = read_table(file, ("from", "to")).columns
    merged_classes: dict[str, str] = {}
    for source, target in zip(columns["from"], columns["to"], strict=True):
        if not (source and target):
            raise WastebenchError(f"--merge {file}: the row of {source or target!r} needs both `from` and `to`.")
        if merged_classes.setdefault(source, target) != target:
            raise WastebenchError(f"--merge {file} gives {source!r} two classes. Keep one.")
    return merged_classes
