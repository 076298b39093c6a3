"""Registers the built-in augmentations. OpenCV and keras-cv are imported only when one is used."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from wastebench import PLAIN, AugmentationSpec, CodeVersion, View, hookimpl

from .. import versions
from ..published import load_bundled_dataset

BACKGROUNDS = "backgrounds"


class NoAugmentation:
    def views(self) -> list[View]:
        return [PLAIN]


class Flips:
    def views(self) -> list[View]:
        return [PLAIN, View("flipped", lambda image, rng: image[::-1, ::-1].copy(), random=False)]


@dataclass
class Marin:
    """The paper names the transformations but not their ranges, so the defaults are wastebench's."""

    rotation: Annotated[float, "maximum rotation in degrees"] = 20
    shift: Annotated[float, "maximum translation, as a fraction of the width or height"] = 0.1
    shear: Annotated[float, "maximum shear angle in degrees"] = 10

    def views(self) -> list[View]:
        from .transformations import apply_random_affine

        transform = partial(apply_random_affine, rotation=self.rotation, shift=self.shift, shear=self.shear)
        return [View("marin", transform)]


class Nnamoko:
    def views(self) -> list[View]:
        from .transformations import apply_random_transformation

        return [View("nnamoko", apply_random_transformation)]


@dataclass
class BackRep:
    with_plain: bool
    backgrounds: Annotated[Path | None, "directory of background images; if unset, the BackRep authors' set"] = None

    def views(self) -> list[View]:
        from wastebench import open_images

        from .backrep import BackgroundReplacer

        view = View("backrep", BackgroundReplacer(open_images(self.backgrounds or BACKGROUNDS)))
        return [view, PLAIN] if self.with_plain else [view]


@dataclass
class RandAugment:
    operations: Annotated[int, "number of random operations per image"] = 3
    magnitude: Annotated[float, "strength of the operations, from 0 to 1"] = 0.5

    def views(self) -> list[View]:
        from .randaugment import RandAugmenter

        return [View("randaugment", RandAugmenter(self.operations, self.magnitude))]


@hookimpl
def wastebench_augmentations() -> list[AugmentationSpec]:
    backrep = versions.BACKREP | CodeVersion({}, files=[load_bundled_dataset(BACKGROUNDS).manifest])
    opencv = versions.TRANSFORMATIONS
    return [
        AugmentationSpec("none", NoAugmentation, "no augmentation", code=CodeVersion({})),
        AugmentationSpec(
            "flips", Flips, "the original plus a copy flipped on both axes (LittleAug)", code=versions.FLIPS
        ),
        AugmentationSpec("backrep", BackRep, "background replacement (BackRep)", {"with_plain": False}, code=backrep),
        AugmentationSpec(
            "backrep+plain", BackRep, "the original plus a BackRep copy", {"with_plain": True}, code=backrep
        ),
        AugmentationSpec("marin", Marin, "random rotation, translation, shear and horizontal flip", code=opencv),
        AugmentationSpec("nnamoko", Nnamoko, "the original or one of 13 transformations, at random", code=opencv),
        AugmentationSpec("randaugment", RandAugment, "keras-cv's RandAugment policy", code=versions.RANDAUGMENT),
    ]
