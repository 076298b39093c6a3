"""`train`: selects the most accurate model within a size and latency budget, refits it and exports it."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Unpack, cast

from ..datasets.options import DatasetKeywords, DatasetOptions
from ..datasets.pool import EXTRA, UNLABELED
from ..datasets.splits import check_fold_count
from ..execution.deadline import DeadlineWorker
from ..execution.pools import load_with_pools
from ..exports.destination import check_destination, read_previous_export
from ..exports.record import check_format
from ..exports.writing import ExportOptions, inherit_options
from ..images.decode_cache import enable_decode_cache
from ..inference.abstention import check_accuracy
from ..ingest.resolver import DatasetName, resolve_given_splits, resolve_given_test_sets
from ..model_search.budgets import Budgets
from ..model_search.candidate import Candidate
from ..model_search.folds import FOLD_COUNT, create_folds
from ..model_search.quantities import parse_duration, parse_size
from ..model_search.report import SelectionError, TrainResult, describe_failure, list_candidate_results
from ..model_search.search import Search
from ..model_search.trainer import RunTrainer
from ..plugin_api.candidates import SearchTask
from ..plugin_api.plugin_manager import get_plugin_manager
from ..plugin_api.protocols import ExportFormat
from ..utils.console import print_notice
from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.locks import hold_cache_leases
from ..utils.paths import translate_disk_full_error
from .evaluate import to_list


def train(
    dataset: DatasetName,
    out: str | Path,
    *,
    max_size: str | float | None = None,
    max_latency: str | float | timedelta | None = None,
    time_limit: str | float | timedelta = "20m",
    unlabeled: str | Path | None = None,
    extra_train: DatasetName | Sequence[DatasetName] = (),
    format: str | None = None,
    accuracy: float | None = None,
    overwrite: bool = False,
    **dataset_options: Unpack[DatasetKeywords],
) -> TrainResult:
    """Export to `out` the most accurate candidate that meets the budgets; see docs/train.md.

    A budget is a string with a unit, such as "5MB" or "50ms", or a number of bytes or seconds. If no candidate meets
    them, `SelectionError` names the nearest.
    """
    start_time, out = time.monotonic(), Path(out).expanduser()
    budgets = Budgets(
        math.inf if max_size is None else parse_size(max_size, "--max-size"),
        math.inf if max_latency is None else parse_duration(max_latency, "--max-latency", "50ms or 0.2s"),
    )
    limit_seconds = parse_duration(time_limit, "--time-limit", "20m or 1h30m")
    runtime, accuracy = _resolve_export_options(out, format, accuracy, overwrite)
    options = DatasetOptions(**dataset_options)
    check_fold_count(fold_count := FOLD_COUNT if options.folds is None else options.folds)
    with translate_disk_full_error(), hold_cache_leases(), enable_decode_cache(), DeadlineWorker() as worker:
        resolve = resolve_given_splits if options.folds is None else resolve_given_test_sets
        loaded, pools = load_with_pools(dataset, replace(options, folds=None), unlabeled, to_list(extra_train), resolve)
        folds = create_folds(loaded.manifest, fold_count, keep_given=options.folds is None)
        print_notice(folds.describe())
        trainer = RunTrainer(loaded, pools, folds, budgets, runtime, accuracy, out, overwrite, worker)
        candidates = _create_candidates(trainer)
        search = Search(
            candidates,
            trainer,
            budgets,
            folds.groups,
            len(folds.manifests),
            limit_seconds,
            start_time,
            test_count=folds.test_count,
        )
        if (selection := search.run()) is None:
            raise SelectionError(describe_failure(search), list_candidate_results(search, None))
        is_refit = not selection.refit_obstacle
        run = trainer.get_run(selection.candidate, None if is_refit else 0)
        test_accuracy = trainer.score_test_sets()
    warnings = [] if is_refit else [f"The first fold's model was exported, since {selection.refit_obstacle}."]
    if folds.unvalidated_classes:
        names = format_truncated_list(folds.unvalidated_classes)
        warnings.append(f"The accuracy covers no image of {names}. Add independent images of each to the dataset.")
    for warning in warnings:
        print_notice(f"warning: {warning}")
    return TrainResult(
        entry=selection.candidate.label,
        run_id=run.id,
        file=out.absolute() / selection.export.files[0].name,
        accuracy=selection.accuracy,
        test_accuracy=test_accuracy,
        is_refit=is_refit,
        training_count=run.read_manifest().sizes["train"],
        warnings=[*loaded.warnings, *warnings],
        seconds=time.monotonic() - start_time,
        candidates=list_candidate_results(search, selection.candidate),
        export=selection.export,
    )


def _resolve_export_options(
    out: Path, runtime: str | None, accuracy: float | None, overwrite: bool
) -> tuple[ExportFormat, float | None]:
    """Return the format and the target accuracy, which default to those of an export in `out`, and check `out`."""
    check_format(runtime)
    check_accuracy(accuracy)
    options = ExportOptions(cast(ExportFormat | None, runtime), accuracy)
    if previous := read_previous_export(out, overwrite):
        options = inherit_options(options, previous, out, "pass another --out")
    check_destination(out, options.runtime or "onnx", overwrite)
    return options.runtime or "onnx", options.accuracy


def _create_candidates(trainer: RunTrainer) -> list[Candidate]:
    """Return the plugins' candidates, each without and, if there is any, with the extra training data."""
    manifest = trainer.folds.refit_manifest
    extra_count, unlabeled_count = (
        sum(len(pool.select_rows(manifest)) for pool in trainer.pools if pool.kind == kind)
        for kind in (EXTRA, UNLABELED)
    )
    task = SearchTask(
        format=trainer.runtime,
        class_count=len(manifest.class_names),
        labeled_count=manifest.sizes["train"],
        unlabeled_count=unlabeled_count,
        test_count=trainer.folds.test_count,
    )
    candidates = [
        trainer.create_candidate(spec, uses_extra_data=count > 0)
        for count in sorted({0, extra_count})
        for spec in get_plugin_manager().list_candidates(replace(task, extra_count=count))
    ]
    if not candidates:
        raise WastebenchError("No plugin implements wastebench_candidates. Reinstall wastebench.")
    return list({candidate.label: candidate for candidate in candidates}.values())
