"""BackRep (Patrizi et al. 2021): segments the object and pastes it on a random background."""

import cv2
import numpy as np

from wastebench import Images

MASK_SIZE = 160
BACKGROUND_SIZE = 768
MAX_BACKGROUNDS = 200

_Y, _X = np.mgrid[-1 : 1 : MASK_SIZE * 1j, -1 : 1 : MASK_SIZE * 1j].reshape(2, -1).astype(np.float32)
_QUADRATIC_BASIS = np.column_stack([np.ones_like(_X), _X, _Y, _X * _X, _X * _Y, _Y * _Y])
_BORDER_INDICES = np.flatnonzero(np.maximum(abs(_X), abs(_Y)) > 0.9)[::3]


def _make_disc_kernel(size: int) -> np.ndarray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size, size))


def _estimate_backdrop(lab: np.ndarray) -> np.ndarray | None:
    """Fits a quadratic surface to the pale border pixels of `lab`. Returns None if too few are pale."""
    border = lab.reshape(-1, 3)[_BORDER_INDICES]
    chroma = np.hypot(border[:, 1] - 128, border[:, 2] - 128)
    is_inlier = (chroma < 15) & (border[:, 0] > 0.7 * np.percentile(border[:, 0], 90))
    for tolerance in (12, 8, 6):
        if is_inlier.mean() < 0.15:
            return None
        basis = _QUADRATIC_BASIS[_BORDER_INDICES[is_inlier]]
        # The ridge penalty keeps the surface flat where the object covers the border.
        weights = np.linalg.solve(basis.T @ basis + np.diag([0, 2, 2, 8, 8, 8]), basis.T @ border[is_inlier])
        residuals = border - _QUADRATIC_BASIS[_BORDER_INDICES] @ weights
        is_inlier &= np.linalg.norm(residuals * (1, 2, 2), axis=1) < tolerance
    return (_QUADRATIC_BASIS @ weights).reshape(lab.shape)


def segment_object(image: np.ndarray) -> np.ndarray:
    """Returns the object's alpha mask, in [0, 1].

    Clear glass and white paper have the backdrop's colour, so the mask is the convex hull of the edges. It errs
    towards keeping backdrop pixels, not removing object pixels.
    """
    small = cv2.resize(image, (MASK_SIZE, MASK_SIZE), interpolation=cv2.INTER_AREA)
    lab = cv2.cvtColor(small, cv2.COLOR_RGB2LAB)
    mask = np.zeros((MASK_SIZE, MASK_SIZE), np.uint8)
    if (backdrop := _estimate_backdrop(lab.astype(np.float32))) is not None:
        difference = lab - backdrop
        # Shadows and glare change lightness moderately, but not chroma.
        is_foreground = (np.hypot(difference[..., 1], difference[..., 2]) > 9) | (difference[..., 0] < -55)
        edges = cv2.Canny(cv2.GaussianBlur(lab, (3, 3), 0), 14, 36) > 0
        closed = cv2.morphologyEx((is_foreground | edges).astype(np.uint8), cv2.MORPH_CLOSE, _make_disc_kernel(11))
        contours, _ = cv2.findContours(closed, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        long_contours = [contour for contour in contours if cv2.arcLength(contour, True) > MASK_SIZE / 2]
        if long_contours:
            cv2.fillConvexPoly(mask, cv2.convexHull(np.vstack(long_contours)), 1)
    if mask.mean() < 0.02:
        mask[:] = 1
    feathered = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 0.8)
    return cv2.resize(feathered, image.shape[1::-1])


class BackgroundReplacer:
    def __init__(self, images: Images) -> None:
        self._backgrounds = images.take(range(min(len(images), MAX_BACKGROUNDS))).arrays(BACKGROUND_SIZE)

    def _sample_background(self, size: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        crop_size = int(BACKGROUND_SIZE * rng.uniform(0.4, 1))
        top, left = rng.integers(BACKGROUND_SIZE - crop_size + 1, size=2)
        patch = self._backgrounds[rng.integers(len(self._backgrounds)), top : top + crop_size, left : left + crop_size]
        return cv2.resize(patch, size, interpolation=cv2.INTER_AREA)

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        # Scaled down, so that an object that fills the frame also gets a background.
        return self.paste(image, segment_object(image), rng.uniform(0.65, 1), rng)

    def paste(self, image: np.ndarray, opacity: np.ndarray, scale: float, rng: np.random.Generator) -> np.ndarray:
        height, width = image.shape[:2]
        shift_x, shift_y = rng.random(2) * (1 - scale) * (width, height)
        matrix = np.array([[scale, 0, shift_x], [0, scale, shift_y]])
        warped = cv2.warpAffine(image, matrix, (width, height), borderMode=cv2.BORDER_REPLICATE)
        opacity = cv2.warpAffine(opacity, matrix, (width, height))
        return cv2.blendLinear(warped, self._sample_background((width, height), rng), opacity, 1 - opacity)
