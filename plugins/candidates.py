"""Offers the built-in candidates of `wastebench train`, with their expected sizes and times."""

from typing import NamedTuple

from wastebench import CandidateSpec, SearchTask, cores, gpus, hookimpl

from .distillation.schedule import BATCH_SIZE, get_step_count
from .networks import tiny


class BackboneCost(NamedTuple):
    size_bytes: int  # in int8
    feature_count: int
    images_per_core_second: float


BACKBONES = {
    "mobilenetv2": BackboneCost(2_600_000, 1280, 75),
    "dinov2": BackboneCost(23_000_000, 768, 9),
    "siglip2": BackboneCost(94_000_000, 768, 3.3),
}
PROBES = (
    (["mobilenetv2"], "lr"),
    (["dinov2"], "lr"),
    (["siglip2"], "lr"),
    (["siglip2"], "guided"),
    (["dinov2", "siglip2"], "lr"),
)
TEACHER_BACKBONE = "siglip2"
HEAD_IMAGES_PER_SECOND = 2000
STARTUP_SECONDS = 20  # to import TensorFlow, or to quantize a backbone
MAX_EFFECTIVE_CORES = 16  # a GPU counts as this many


def _get_core_count() -> int:
    return MAX_EFFECTIVE_CORES if gpus() else min(cores(), MAX_EFFECTIVE_CORES)


def _estimate_extraction_seconds(task: SearchTask, backbones: list[str], reads_unlabeled: bool) -> dict[str, float]:
    counts = {
        "labeled": task.labeled_count + task.test_count,
        "extra": task.extra_count,
        "unlabeled": task.unlabeled_count if reads_unlabeled else 0,
    }
    return {
        f"{name} features of {kind} images": count / BACKBONES[name].images_per_core_second / _get_core_count()
        for name in backbones
        for kind, count in counts.items()
        if count
    }


def _estimate_size(task: SearchTask, backbones: list[str]) -> int:
    """The head stays in fp32."""
    return sum(BACKBONES[name].size_bytes + 4 * BACKBONES[name].feature_count * task.class_count for name in backbones)


def _list_probes(task: SearchTask) -> list[CandidateSpec]:
    return [
        CandidateSpec(
            f"{'+'.join(backbones)}-{head}",
            size_bytes=_estimate_size(task, backbones),
            fit_seconds=1 + (task.labeled_count + task.extra_count) / HEAD_IMAGES_PER_SECOND,
            cached_seconds=_estimate_extraction_seconds(task, backbones, reads_unlabeled=False),
        )
        for backbones, head in PROBES
    ]


def _list_small_models(task: SearchTask) -> list[CandidateSpec]:
    """Each is a fallback for the larger ones and for the teacher, which it is not expected to surpass."""
    labeled_count = task.labeled_count + task.extra_count
    image_count = labeled_count + task.unlabeled_count
    student_passes = get_step_count(image_count) * BATCH_SIZE
    tiny_passes = max(tiny.MIN_EPOCHS * labeled_count, tiny.MIN_STEPS * BATCH_SIZE)
    teacher_seconds = _estimate_extraction_seconds(task, [TEACHER_BACKBONE], reads_unlabeled=True)

    def estimate_training_seconds(image_passes: int, images_per_core_second: float) -> float:
        return STARTUP_SECONDS + image_passes / images_per_core_second / _get_core_count()

    return [
        CandidateSpec(
            "distilled-25mb",
            size_bytes=_estimate_size(task, ["dinov2"]),
            fit_seconds=2 + image_count / HEAD_IMAGES_PER_SECOND,
            cached_seconds=teacher_seconds
            | {"int8 dinov2 features": estimate_training_seconds(image_count + task.test_count, 15)},
            fallback_for=[f"{TEACHER_BACKBONE}-lr"],
        ),
        CandidateSpec(
            "distilled-5mb",
            size_bytes=_estimate_size(task, ["mobilenetv2"]),
            fit_seconds=estimate_training_seconds(student_passes, 60),
            cached_seconds=teacher_seconds,
            fallback_for=[f"{TEACHER_BACKBONE}-lr", "distilled-25mb"],
        ),
        CandidateSpec(
            "distilled-1mb",
            size_bytes=850_000,
            fit_seconds=estimate_training_seconds(student_passes, 75),
            cached_seconds=teacher_seconds,
            fallback_for=[f"{TEACHER_BACKBONE}-lr", "distilled-25mb", "distilled-5mb"],
        ),
        CandidateSpec(  # for a time limit that is too short for the teacher
            "tiny-mobilenet",
            size_bytes=720_000,
            fit_seconds=estimate_training_seconds(tiny_passes, 150),
            fallback_for=[f"{TEACHER_BACKBONE}-lr", "dinov2-lr", "distilled-25mb", "distilled-5mb", "distilled-1mb"],
        ),
    ]


@hookimpl
def wastebench_candidates(task: SearchTask) -> list[CandidateSpec]:
    return [*_list_probes(task), *_list_small_models(task)]
