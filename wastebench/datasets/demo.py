"""`demo`: synthetic images generated from fixed seeds, so that a first run needs no download."""

import io
import random
from collections.abc import Iterator

from filelock import FileLock
from PIL import Image, ImageDraw

from ..utils.files import hash_bytes, write_text
from ..utils.paths import make_data_directory
from .dataset import Dataset
from .manifest import Manifest, Row
from .reference import DEMO
from .store import ImageStore

VERSION = 1
IMAGE_SIZE = 64
IMAGES_PER_CLASS = {"train": 40, "val": 10, "test": 20}
# Each class's mean colour, and its shape's width and height.
CLASSES = {
    "bottle": ((70, 140, 90), 12, 40),
    "box": ((160, 115, 70), 34, 28),
    "can": ((140, 140, 155), 18, 28),
    "peel": ((190, 160, 50), 36, 30),
}


def create_demo_dataset() -> Dataset:
    directory = make_data_directory("datasets", f"demo-v{VERSION}")
    store = ImageStore(directory / "images.arrow")
    with FileLock(directory / "lock"):
        if not store.file.exists():
            images = list(_generate_images())
            write_text(directory / "manifest.csv", Manifest.from_rows(row for row, _ in images).text)
            store.write((row.sha256, data) for row, data in images)
    return Dataset(DEMO, f"synthetic-v{VERSION}", Manifest.read(directory / "manifest.csv"), store)


def _generate_images() -> Iterator[tuple[Row, bytes]]:
    for split, count in IMAGES_PER_CLASS.items():
        for label in CLASSES:
            for index in range(count):
                name = f"{split}/{label}/{index:02}.png"
                stream = io.BytesIO()
                draw_demo_image(label, random.Random(name)).save(stream, "PNG")
                yield Row(name, hash_bytes(stream.getvalue()), label, split, name), stream.getvalue()


def draw_demo_image(label: str, rng: random.Random) -> Image.Image:
    mean_colour, width, height = CLASSES[label]
    background = tuple(rng.randint(190, 245) for _ in range(3))
    colour = tuple(channel + rng.randint(-45, 45) for channel in mean_colour)
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), background)
    draw = ImageDraw.Draw(image)
    x, y, scale = rng.randint(24, 40), rng.randint(26, 38), rng.uniform(0.4, 0.6)
    box = (x - width * scale, y - height * scale, x + width * scale, y + height * scale)
    if label == "peel":
        draw.arc(box, 10, 200, colour, 7)
    else:
        draw.rounded_rectangle(box, 0 if label == "box" else 4, colour, "dimgrey")
    if label == "bottle":
        draw.rectangle((x - 2, box[1] - 7, x + 2, box[1]), colour)
    image = image.rotate(rng.uniform(0, 360), Image.Resampling.BILINEAR, fillcolor=background)
    for _ in range(25):
        image.putpixel((rng.randrange(IMAGE_SIZE), rng.randrange(IMAGE_SIZE)), (rng.randint(60, 200),) * 3)
    return image
