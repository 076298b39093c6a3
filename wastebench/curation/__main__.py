"""python -m wastebench.curation NAME SOURCE: rewrites datasets/NAME/manifest.csv and removed.csv."""

import argparse
import csv
from pathlib import Path

from ..utils.files import write_text
from . import compostnet, marine, realwaste, sekar, warp, wild

BUILDERS = {
    "backgrounds": compostnet.build_backgrounds,
    "compostnet": compostnet.build_compostnet,
    "marine": marine.build_marine,
    "marine-objects": marine.build_marine_objects,
    "realwaste": realwaste.build_realwaste,
    "sekar": sekar.build_sekar,
    "trashnet": compostnet.build_trashnet,
    "warp": warp.build_warp,
    "wild": wild.build_wild,
}


def rebuild_manifest(name: str, source: Path, card_directory: Path) -> None:
    manifest, removed = BUILDERS[name](source, card_directory)
    write_text(card_directory / "manifest.csv", manifest.text)
    if removed:
        with (card_directory / "removed.csv").open("w", newline="", encoding="utf-8") as stream:
            csv.writer(stream, lineterminator="\n").writerows([("id", "reason"), *sorted(removed.items())])
    print(f"{name}: {len(manifest.rows):,} images, {len(removed):,} removed, digest {manifest.digest}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=BUILDERS)
    parser.add_argument("source", type=Path, help="the full upstream data, laid out as the dataset's card says")
    arguments = parser.parse_args()
    rebuild_manifest(arguments.name, arguments.source, Path("datasets", arguments.name))
