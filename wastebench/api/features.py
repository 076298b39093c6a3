"""`extract_features`: a backbone's or a saved model's embeddings of a dataset."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from ..datasets.fetching import ensure_fetched
from ..datasets.manifest import Manifest
from ..datasets.options import DatasetKeywords, DatasetOptions
from ..execution.planning import resolve_entries
from ..execution.worker import Worker
from ..exports.record import ExportRecord
from ..inference.features import compute_entry_features, compute_saved_model_features
from ..inference.model_loading import SavedModel, get_run_cache
from ..ingest.resolver import DatasetName
from ..plugin_api.plugin_manager import get_plugin_manager
from ..plugin_api.specs import ModelSpec
from ..runs.entry import Entry
from ..selection.dataset_lookup import lookup_dataset
from ..selection.query import RunQuery, select_run_with_model, to_run_reference
from ..utils.console import print_notice
from ..utils.errors import WastebenchError
from ..utils.locks import hold_cache_leases
from ..utils.outputs import check_output, write_output

PROBE_HEAD = "lr"  # any head on pooled features has the backbone's features as its `embed`


@dataclass(frozen=True, eq=False, repr=False)
class Features:
    """One row per image, sorted by id. The field names are also the keys of the .npz file."""

    features: np.ndarray
    labels: np.ndarray  # indices into `class_names`
    ids: np.ndarray
    groups: np.ndarray
    splits: np.ndarray
    class_names: np.ndarray

    def __repr__(self) -> str:
        image_count, dimension_count = self.features.shape
        return f"<Features: {image_count:,} images, {dimension_count:,} dimensions, {len(self.class_names)} classes>"


@hold_cache_leases()
def extract_features(
    backbone_or_run: Any,
    dataset: DatasetName,
    split: str | None = None,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    trust: bool = False,
    **dataset_options: Unpack[DatasetKeywords],
) -> Features:
    """Return the embeddings of `split`, or of all images, and write them to the .npz file `out` if it is given.

    `backbone_or_run` is a backbone's name, or selects a run as in `export`.
    """
    if output_file := Path(out).expanduser() if out else None:
        if output_file.suffix.casefold() != ".npz":
            raise WastebenchError(f"--out must be an .npz file, not {out}.")
        check_output(output_file, overwrite=overwrite)
    reference = (
        backbone_or_run.run_id if isinstance(backbone_or_run, ExportRecord) else to_run_reference(backbone_or_run)
    )
    model = _find_backbone_entry(reference) or select_run_with_model(RunQuery(reference))
    source = lookup_dataset(dataset, DatasetOptions(**dataset_options))
    rows = source.manifest.rows if split is None else source.get_split(split)
    ensure_fetched(source)
    subset = source.derive(source.name, Manifest(rows))
    if isinstance(model, Entry):
        features = compute_entry_features(subset, model)
    else:
        with Worker() as worker:
            saved_model = SavedModel.from_run(model, trust)
            features = saved_model.call(worker, compute_saved_model_features, subset, get_run_cache(model))
    ids, groups, splits = (np.array([getattr(row, name) for row in rows]) for name in ("id", "group", "split"))
    labels, class_names = np.array(source.manifest.get_labels(rows)), np.array(source.manifest.class_names)
    result = Features(features, labels, ids, groups, splits, class_names)
    if output_file:
        with write_output(output_file, overwrite=overwrite) as temporary_path, temporary_path.open("wb") as stream:
            np.savez(stream, **vars(result))
        print_notice(f"Wrote {features.shape[1]:,} features for each of {len(rows):,} images to {output_file}.")
    return result


def _find_backbone_entry(name: str) -> Entry | None:
    """Return a linear probe on the backbone `name`, or None if `name` is a path or no backbone."""
    model_name = f"{name}:{PROBE_HEAD}"
    if ("/" in name and Path(name).expanduser().exists()) or not get_plugin_manager().get_provider(
        ModelSpec, model_name
    ):
        return None
    if get_plugin_manager().get_provider(ModelSpec, name):  # OWNER/NAME:HEAD
        return None
    entries, failures = resolve_entries([model_name], ["none"], {})
    if failures:
        raise WastebenchError(failures[0])
    return entries[0]
