"""Groups a custom dataset's source images, so that related images are assigned to the same split."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..auditing.dependence import Links, find_dependence_links
from ..auditing.duplicates import ScanResult, list_subsets
from ..auditing.group_evidence import Evidence
from ..auditing.group_inference import GroupInference
from ..datasets.image_record import ImageRecord, group_ids_by
from ..utils.errors import WastebenchError, format_suggestion
from .class_directories import TOP_FOLDER
from .listing import Listing, format_count

GROUP_BY_VALUES = ("auto", "none", "name", "time", "folder", TOP_FOLDER, "likeness")


@dataclass(frozen=True)
class Groups:
    """Three partitions of the source images' ids, each at least as coarse as the one before it."""

    duplicates: list[list[str]]
    explicit: list[list[str]]  # also merged by a group column or --group-by
    inferred: list[list[str]]  # also merged by group inference
    names: dict[str, str]  # the group's name, for some of its images
    frames: set[str]  # images that are separate captures, however similar
    notes: list[str]
    dependence_links: Links = field(default_factory=dict)  # inferred only if a split is given


def check_group_by(listing: Listing, group_by: str | None) -> None:
    if group_by == TOP_FOLDER and not listing.group_source:
        raise WastebenchError(f"--group-by {TOP_FOLDER} needs GROUP/CLASS directories. Try --group-by folder.")
    if group_by is None or group_by in GROUP_BY_VALUES or listing.group_source:
        return
    try:
        if re.compile(group_by).groups:
            return
    except re.error as error:
        raise WastebenchError(f"--group-by {group_by!r} is not a valid pattern: {error}.") from None
    raise WastebenchError(
        f"--group-by {group_by!r} is not a column of this dataset.{format_suggestion(group_by, GROUP_BY_VALUES)} "
        f"Use a column, one of {', '.join(GROUP_BY_VALUES)}, or a regular expression that captures the group from a "
        "path."
    )


def find_groups(images: Sequence[ImageRecord], scan: ScanResult, listing: Listing, group_by: str | None) -> Groups:
    """Group `images`. If `listing` provides groups, they are authoritative and none are inferred."""
    duplicates = scan.get_duplicate_groups()
    if listing.group_source:
        given = group_ids_by(images, lambda image: image.group)
        explicit = scan.get_duplicate_groups(given)
        names = {image.id: image.group for image in images if image.group}
        note = f"{len(given):,} groups given by {listing.group_source}"
        return Groups(duplicates, explicit, explicit, names, set(names), [note])
    if group_by == "none" or not images:
        return Groups(duplicates, duplicates, duplicates, {}, set(), ["only duplicates are kept together"])
    evidence = Evidence(images, scan)
    inference = GroupInference(evidence, duplicates, group_by or "auto")
    inferred = list_subsets(inference.groups)
    is_automatic = group_by in (None, "auto")
    links = find_dependence_links(evidence) if is_automatic and any(image.split for image in images) else {}
    notes = _describe_inferred_groups(inference, inferred, group_by)
    explicit = duplicates if is_automatic else inferred
    return Groups(duplicates, explicit, inferred, inference.names, inference.frames, notes, links)


def _describe_inferred_groups(inference: GroupInference, groups: list[list[str]], group_by: str | None) -> list[str]:
    reasons = [
        f"{format_count(len(pairs), 'image')} by {reason}, such as {' and '.join(next(iter(pairs.items())))}"
        for reason, pairs in inference.reasons.items()
    ]
    if reasons:
        sizes = [len(names) for names in groups if len(names) > 1]
        override = "" if group_by else " (--group-by overrides this)"
        group_count = format_count(len(sizes), "group")
        heading = f"kept {sum(sizes):,} images together in {group_count} of up to {max(sizes):,} images{override}:"
        notes = ["\n    ".join([heading, *reasons])]
    elif group_by in (None, "auto"):
        notes = ["inferred no groups from file names, subdirectories, capture times, file order or similarity"]
    else:
        notes = [f"--group-by {group_by} groups no images, so only duplicates are kept together"]
    if inference.has_divided_groups:
        notes.append(
            "warning: some inferred groups would contain most of a class, and were divided so that it can be split. "
            "Scores may be optimistically biased: add independent images, or pass --group-by"
        )
    return notes
