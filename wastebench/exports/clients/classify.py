"""Classifies images with the model in this directory: `python classify.py IMAGE...`."""

import argparse
import io
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms

Tensors = dict[str, np.ndarray]

EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Prediction(NamedTuple):
    label: str  # the most probable class
    probability: float
    reason: str  # why the model abstains, or "" if it doesn't


class Classifier:
    """Loads the export in `directory`. `model_name` defaults to the file that export.json selects."""

    def __init__(self, directory: str | Path, model_name: str | None = None) -> None:
        self.record = json.loads(Path(directory, "export.json").read_text(encoding="utf-8"))
        load_model = load_onnx_model if self.record["runtime"] == "onnx" else load_litert_model
        self.run_model = load_model(Path(directory, model_name or self.record["selected"]))

    def classify(self, data: bytes) -> Prediction:
        """`data` is the content of an image file."""
        outputs = self.run_model(preprocess(data, self.record["runtime"], self.record["inputs"]))
        probabilities = outputs["probabilities"].ravel()
        probability, reason = float(probabilities.max()), ""
        if rule := self.record["rule"]:
            if rule["max_distance"] is not None and outputs["distance"].item() > rule["max_distance"]:
                reason = "out of distribution"
            elif probability < rule["min_confidence"]:
                reason = "low confidence"
        return Prediction(self.record["class_names"][probabilities.argmax()], probability, reason)


def load_onnx_model(file: Path) -> Callable[[Tensors], Tensors]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session = onnxruntime.InferenceSession(file)
    output_names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(output_names, session.run(None, inputs), strict=True))


def load_litert_model(file: Path) -> Callable[[Tensors], Tensors]:
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(str(file), num_threads=os.cpu_count()).get_signature_runner()
    return lambda inputs: runner(**inputs)


def preprocess(data: bytes, runtime: str, inputs: list[dict[str, Any]]) -> Tensors:
    """Return the model's inputs. An ONNX model resizes the image itself."""
    if runtime == "onnx":
        return {"image": np.asarray(decode_image(data, max(max(get_scaled_size(spec)) for spec in inputs)))}
    tensors = {}
    for number, spec in enumerate(inputs, 1):
        image = resize_image(decode_image(data, max(get_scaled_size(spec))), spec)
        tensors["image" if number == 1 else f"image_{number}"] = np.asarray(image)[None]
    return tensors


def get_scaled_size(spec: dict[str, Any]) -> tuple[int, int]:
    """Return the width and height to which an image is scaled before its centre is cropped."""
    height, width = (int(length / spec["resizing"]["crop"] + 1e-9) for length in spec["size"])
    return width, height


def resize_image(image: Image.Image, spec: dict[str, Any]) -> Image.Image:
    """Scale `image`, then crop or pad it to `spec["size"]`."""
    resizing, (width, height) = spec["resizing"], get_scaled_size(spec)
    if resizing["fit"] != "squash":
        # Keep the aspect ratio: "shorter" covers the scaled size, and "longer" fits inside it.
        select = max if resizing["fit"] == "shorter" else min
        target, source = select((width, image.width), (height, image.height), key=lambda pair: pair[0] / pair[1])
        if resizing["fit"] == "shorter":
            width, height = (length * target // source for length in image.size)
        else:
            width, height = (max(1, round(length * target / source)) for length in image.size)
    scaled = image.resize((width, height), Image.Resampling[resizing["interpolation"].upper()])

    def get_margin(excess: int) -> int:
        return round(excess / 2) if resizing["centring"] == "round" and excess > 0 else int(excess / 2)

    input_height, input_width = spec["size"]
    canvas = Image.new("RGB", (input_width, input_height), tuple(resizing["border"]))
    canvas.paste(scaled, (-get_margin(width - input_width), -get_margin(height - input_height)))
    return canvas


def decode_image(data: bytes, target_size: int) -> Image.Image:
    """Return the EXIF-oriented 8-bit sRGB image. A large JPEG is reduced, to at least twice `target_size`."""
    if data.startswith(b"\xff\xd8"):
        data += b"\xff\xd9"  # some JPEG files lack their end marker
    image: Image.Image = Image.open(io.BytesIO(data))
    image.draft(None, (2 * target_size, 2 * target_size))
    image.load()
    with suppress(Exception):  # no orientation tag, or corrupt EXIF data
        image = image.transpose(EXIF_TRANSPOSES[image.getexif()[ExifTags.Base.Orientation]])
    return _to_srgb(image)


def _to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_scale_to_uint8(np.asarray(image)))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK") and (transform := _build_srgb_transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _scale_to_uint8(samples: np.ndarray) -> np.ndarray:
    """Scale from the conventional range that fits `samples`, or else from their actual range extended to 0."""
    is_float, is_finite = samples.dtype.kind == "f", np.isfinite(samples)
    low, high = float(samples.min(initial=0, where=is_finite)), float(samples.max(initial=0, where=is_finite))
    overshoot = 0.25 if is_float else 0  # resampling leaves floats slightly out of range
    levels = (1, 255, 4095, 65535) if is_float else (255, 4095, 65535)
    for level in levels:
        is_nearly_black = level != levels[0] and high < level / 16
        if -overshoot * level <= low and high <= (1 + overshoot) * level and not is_nearly_black:
            low, high = 0, level
            break
    scale = 255 / (high - low)
    return np.nan_to_num(samples.astype(np.float32) * scale - low * scale).clip(0, 255).round().astype(np.uint8)


@lru_cache(maxsize=32)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        # NOCACHE makes the transform thread-safe.
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
        # The description is not sufficient: Samsung's wide gamut is "DCI-P3 D65 Gamut with sRGB Transfer".
        is_srgb = (
            mode == "RGB" and "sRGB" in ImageCms.getProfileDescription(source) and _is_identity_transform(transform)
        )
        return None if is_srgb else transform
    return None  # viewers also ignore a corrupt profile


def _is_identity_transform(transform: ImageCms.ImageCmsTransform) -> bool:
    colours = np.array([list(product((64, 128, 192), repeat=3))], np.uint8)
    return np.abs(np.asarray(transform.apply(Image.fromarray(colours))).astype(int) - colours).max() <= 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGE")
    parser.add_argument("--model", help="the name of a model file (default: `selected` in export.json)")
    arguments = parser.parse_args()
    classifier = Classifier(Path(sys.argv[0]).parent, arguments.model)
    for file in arguments.images:
        label, probability, reason = classifier.classify(file.read_bytes())
        reason_column = [reason] if classifier.record["rule"] else []
        print("unsure" if reason else label, f"{probability:.1%}", file, *reason_column, sep="\t")


if __name__ == "__main__":
    main()
