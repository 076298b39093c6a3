"""Resizing and cropping of an image to a network's input size."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from PIL.Image import Image

INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # indexed by Pillow's enum
FITS = ("squash", "shorter", "longer")


@dataclass(frozen=True)
class Resizing:
    """Resizes an image to `size / crop`, then crops the centre to `size`."""

    interpolation: str = "bicubic"  # one of INTERPOLATIONS
    fit: str = "squash"  # ignores the aspect ratio; "shorter" and "longer" keep it and fit that side
    crop: float = 1.0
    centring: Literal["floor", "round"] = "floor"  # of an odd margin: transformers floors, and torchvision rounds
    border: tuple[int, int, int] = (0, 0, 0)  # the padding colour

    def __post_init__(self) -> None:
        for value, choices in ((self.interpolation, INTERPOLATIONS), (self.fit, FITS)):
            if value not in choices:
                raise ValueError(f"Resizing takes one of {', '.join(choices)}, not {value!r}")
        if not self.crop > 0:
            raise ValueError(f"Resizing's crop must be above 0, not {self.crop}")
        object.__setattr__(self, "border", tuple(self.border))  # a list, when read from JSON

    def scaled(self, length: int) -> int:
        """Return the length before cropping that corresponds to the target `length`."""
        return int(length / self.crop + 1e-9)

    def apply(self, image: Image, size: tuple[int, int]) -> Image:
        """Resize and crop `image` to `size` = (height, width)."""
        import PIL.Image

        target_size = size[1], size[0]
        scaled_size = self._compute_scaled_shape(image.size, (self.scaled(size[1]), self.scaled(size[0])))
        image = image.resize(scaled_size, PIL.Image.Resampling[self.interpolation.upper()])
        if scaled_size == target_size:
            return image
        canvas = PIL.Image.new("RGB", target_size, self.border)
        left, top = (
            self._compute_margin(actual - target) for actual, target in zip(scaled_size, target_size, strict=True)
        )
        canvas.paste(image, (-left, -top))
        return canvas

    def _compute_scaled_shape(self, shape: tuple[int, int], box: tuple[int, int]) -> tuple[int, int]:
        if self.fit == "squash":
            return box
        length_pairs = list(zip(box, shape, strict=True))
        if self.fit == "longer":
            new_length, old_length = min(length_pairs, key=lambda pair: pair[0] / pair[1])
            return max(1, round(shape[0] * new_length / old_length)), max(1, round(shape[1] * new_length / old_length))
        new_length, old_length = max(length_pairs, key=lambda pair: pair[0] / pair[1])
        return shape[0] * new_length // old_length, shape[1] * new_length // old_length

    def _compute_margin(self, excess: int) -> int:
        return round(excess / 2) if self.centring == "round" and excess > 0 else int(excess / 2)


SQUASH = Resizing()
