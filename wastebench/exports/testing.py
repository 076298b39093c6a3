"""What `test` needs of an export in place of a run: a record, and the overlap with its training images."""

import hashlib
from collections.abc import Sequence

from ..auditing.training_overlap import IndexedImages, Overlap
from ..datasets.dataset import Dataset
from ..datasets.manifest import Row
from ..datasets.reference import DatasetReference
from ..fingerprint.component import fingerprint_pixel_pipeline
from ..fingerprint.identity import ComponentFingerprint, Fingerprint
from ..inference.leak_check import find_training_overlap, identify_source, report_overlaps
from ..runs.record import RunRecord
from ..runs.storage import list_stored_runs
from ..utils.console import SHORT_ID_LENGTH, print_notice
from .record import DIGESTS_FILE
from .runtime import StoredExport
from .training_digests import TrainingDigests


def describe_as_run(export: StoredExport) -> RunRecord:
    """Return a record of the entry `export`, whose parameters name the model file and its run."""
    record, reference = export.record, DatasetReference.parse(export.record.dataset)
    params = {"file": export.file.name, "run": record.run_id[:SHORT_ID_LENGTH]}
    with export.file.open("rb") as stream:
        files = {"file": hashlib.file_digest(stream, "sha256").hexdigest()}
    checked = next((file for file in record.files if file.name == export.file.name), None)
    fingerprint = Fingerprint(
        model=ComponentFingerprint(name="export", settings=params, files=files),
        augmentation=ComponentFingerprint(name="none"),
        pixels=fingerprint_pixel_pipeline(),
        params=params,
        dataset=reference.name,
        dataset_version=reference.version or "",
        manifest_digest="",
        split="test",
        seed=0,
    )
    return RunRecord(
        fingerprint=fingerprint,
        registered_dataset=False,
        wastebench=record.wastebench,
        hardware=record.hardware,
        class_names=record.class_names,
        scores={},
        model_size_bytes=checked.size_bytes if checked else None,
        train_seconds=None,
        latency_seconds=checked.latency_seconds if checked else None,
    )


def find_export_overlap(
    dataset: Dataset, rows: Sequence[Row], export: StoredExport, use_groups: bool
) -> tuple[dict[str, Overlap], list[str]]:
    """Like `find_training_overlap`, which it calls if the export's run is stored. Otherwise it matches hashes."""
    if run := next((run for run in list_stored_runs() if export.record.run_id in run.ids), None):
        return find_training_overlap(dataset, rows, run, use_groups)
    missing_run = f"run {export.record.run_id[:SHORT_ID_LENGTH]} is not in this data directory"
    if not (file := export.file.with_name(DIGESTS_FILE)).is_file():
        warning = (
            f"{missing_run} and the export has no {DIGESTS_FILE}, so no training images were excluded and scores may "
            "be too high. Export the run again"
        )
        return report_overlaps(dataset, rows, {}, [warning])
    print_notice(f"Matching training images by the hashes in {DIGESTS_FILE}, since {missing_run}.")
    test, source = IndexedImages.from_dataset(dataset, rows), identify_source(dataset.name, dataset.origin)
    return report_overlaps(dataset, rows, TrainingDigests.load(file).find_overlaps(test, source, use_groups), [])
