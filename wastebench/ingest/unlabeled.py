"""Loads `--unlabeled`: every image in a directory or an archive, whatever its layout."""

from pathlib import Path

from ..datasets.dataset import Dataset
from ..datasets.image_files import describe_other_files, is_archive, is_image
from ..datasets.image_record import ImageRecord
from ..datasets.options import DatasetOptions
from ..utils.errors import WastebenchError
from .custom_dataset import load_cached_dataset
from .input_source import InputSource
from .listing import Listing, format_count

PLACEHOLDER_LABEL = "image"  # a manifest's rows need a label


class UnlabeledSource(InputSource):
    def _read_listing(self) -> Listing:
        _, files = self._index_files()
        images = [ImageRecord(name, file, PLACEHOLDER_LABEL) for name, file in files.items() if is_image(name)]
        if not images:
            raise WastebenchError(f"--unlabeled {self.argument} contains no images. Pass a directory that does.")
        return Listing(images, "unlabeled images", notes=[describe_other_files(files)])


def load_unlabeled_images(location: str | Path) -> tuple[Dataset, list[str]]:
    """Returns the readable images at `location`, and notes for the summary."""
    path = Path(location).expanduser()
    if not (path.is_dir() or (path.is_file() and is_archive(path))):
        raise WastebenchError(f"--unlabeled {location} is not a directory or an archive. Pass one that holds images.")
    with UnlabeledSource(str(path)) as source:
        dataset = load_cached_dataset(source, DatasetOptions(skip_unreadable=True, group_by="none"), as_test_set=True)
        notes = [] if source.is_archive else source.listing.notes
    return dataset, [
        format_count(len(dataset.manifest.rows), "unlabeled image"),
        *filter(None, notes),
        *dataset.warnings,
    ]
