"""Contact sheets. They use Pillow, because every run draws several and matplotlib takes a second to import."""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .errors import WastebenchError
from .outputs import check_output

TILE_SIZE = 150
TEXT_COLOUR = "#1f2328"


@cache
def load_font(size: int) -> ImageFont.FreeTypeFont:
    """Load matplotlib's DejaVu Sans, which covers more scripts than Pillow's default font."""
    spec = find_spec("matplotlib")
    assert spec is not None and spec.origin is not None  # noqa: PT018
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)


def create_canvas(width: int, height: int, title: str) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    canvas = Image.new("RGB", (max(width, int(load_font(15).getlength(title)) + 16), height), "white")
    draw = ImageDraw.Draw(canvas)
    draw.text((8, 8), title, TEXT_COLOUR, load_font(15))
    return canvas, draw


def truncate_start(text: str, max_length: int) -> str:
    text = " ".join(text.split())  # Pillow cannot anchor multiline text
    return text if len(text) <= max_length else "…" + text[1 - max_length :]


def check_image_output(file: Path, overwrite: bool) -> None:
    if Image.registered_extensions().get(file.suffix.lower()) not in Image.SAVE:
        raise WastebenchError(f"--out {file} doesn't have an image format's suffix. Use .jpg or .png.")
    check_output(file, overwrite=overwrite)


def draw_contact_sheet(title: str, tiles: Sequence[tuple[np.ndarray, str]], columns: int, file: Path) -> None:
    """Save a grid of `tiles` to `file`. A tile is a square image of `TILE_SIZE` and a caption of up to two lines."""
    width, height = TILE_SIZE + 6, TILE_SIZE + 36
    canvas, draw = create_canvas(columns * width + 10, -(-len(tiles) // columns) * height + 36, title)
    for index, (image, caption) in enumerate(tiles):
        x, y = 8 + index % columns * width, 34 + index // columns * height
        canvas.paste(Image.fromarray(image), (x, y))
        draw.text(
            (x, y + TILE_SIZE + 2),
            "\n".join(truncate_start(line, 24) for line in caption.splitlines()),
            TEXT_COLOUR,
            load_font(11),
        )
    canvas.save(file, quality=88)
