"""Whether distance or confidence better detects that an image is out of distribution."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import wastebench
from wastebench.execution.worker import Worker
from wastebench.inference.abstention import compute_nearest_distances
from wastebench.inference.calibration_data import load_calibration_data
from wastebench.inference.image_inputs import stream_image_inputs
from wastebench.inference.model_loading import SavedModel
from wastebench.inference.prediction import predict_files
from wastebench.selection.query import find_run_by_id

HEADER = ("by", "AUROC, %", "frames rejected at 99% validation coverage, %")


def measure_separation(model: str, frames: Path):
    run = find_run_by_id(wastebench.evaluate(model, "compostnet", split="val")[0].run_id)
    with Worker() as worker:
        calibration_data = load_calibration_data(run, saved := SavedModel.from_run(run), worker)
        outliers = saved.call(worker, predict_files, list(stream_image_inputs(frames)), calibration_data.references)
        features = {
            split: wastebench.extract_features(run.id, "compostnet", split=split).features for split in ("train", "val")
        }
        uncompressed = saved.call(worker, predict_files, list(stream_image_inputs(frames)), features["train"])
    val = calibration_data.sets["val"]
    outlier_scores = {
        "confidence": (-val.confidence, -outliers.probabilities.max(axis=1)),
        "distance": (val.distance, outliers.distances),
        "distance to every training embedding": (
            compute_nearest_distances(features["val"], features["train"]),
            uncompressed.distances,
        ),
    }
    return [
        (
            name,
            100
            * roc_auc_score(
                [0] * len(inlier_scores) + [1] * len(outlier_values), np.concatenate([inlier_scores, outlier_values])
            ),
            100 * np.mean(outlier_values > np.quantile(inlier_scores, 0.99, method="higher")),
        )
        for name, (inlier_scores, outlier_values) in outlier_scores.items()
    ]


@pytest.mark.parametrize("model", ["mobilenetv2-lr", "siglip2-svm", "dinov2-svm"])
def test_marine_frames_for_a_compostnet_model(model, compostnet, shared_data, benchmark, print_table):
    print_table(
        HEADER,
        benchmark.pedantic(measure_separation, [model, shared_data / "trashcan-sample/original_data/images"], rounds=1),
    )
