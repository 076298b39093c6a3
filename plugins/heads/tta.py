"""Test-time augmentation: the flips and quarter turns over which a model averages its probabilities."""

from typing import TYPE_CHECKING, Literal

import numpy as np

from wastebench import View

if TYPE_CHECKING:
    from wastebench import Images

TtaName = Literal["none", "mirror", "rotations", "dihedral"]
# Whether each copy is mirrored, and its number of quarter turns. The original image is always included.
TRANSFORMS: dict[TtaName, list[tuple[bool, int]]] = {
    "none": [],
    "mirror": [(True, 0)],
    "rotations": [(False, 1), (False, 2), (False, 3)],
    "dihedral": [(False, 1), (False, 2), (False, 3), (True, 0), (True, 1), (True, 2), (True, 3)],
}


def _create_view(is_mirrored: bool, turn_count: int) -> View:
    """The view's name keys the cached features, so it must change if its pixels do."""

    def apply(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.ascontiguousarray(np.rot90(np.fliplr(image) if is_mirrored else image, turn_count))

    return View(f"mirrored={is_mirrored} turns={turn_count}", apply, random=False)


def list_augmented_copies(images: Images, tta: TtaName) -> list[Images]:
    return [images, *(images.transformed(_create_view(*transform)) for transform in TRANSFORMS[tta])]
