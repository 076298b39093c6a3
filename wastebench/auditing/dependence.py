"""Finds the held-out images of a given split that depend on its training images.

Group inference links images on weak evidence, because a false link costs little there. A report needs few false
positives, so this module uses stricter thresholds, and no transitive links by order or similarity.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from .group_evidence import BURST_SECONDS, DIRECTORY, NAME, ORDER, SIMILARITY, TIME, Evidence

MAX_DISTANCE_PERCENT = 3  # of the dataset's median distance
MAX_RANK_PERCENT = 4
# Order and similarity also link about 4% of independent images, so fewer links than this are no evidence of a leak.
MIN_LEAK_FRACTION, MIN_LEAK_COUNT = 0.1, 5

type Links = Mapping[str, Sequence[Sequence[str]]]  # sets of dependent ids by reason, the strongest reason first


@dataclass(frozen=True)
class Dependence:
    reason: str
    source_id: str  # the image of another split that it depends on


def find_dependence_links(evidence: Evidence) -> dict[str, list[list[str]]]:
    threshold = evidence.get_threshold(MAX_DISTANCE_PERCENT)
    links: dict[str, Iterable[Sequence[int]]] = {
        NAME: [*evidence.derived_images, *evidence.series_groups.values()],
        DIRECTORY: evidence.directory_groups.values(),
        TIME: evidence.find_time_pairs(BURST_SECONDS),
        ORDER: evidence.find_consecutive_pairs(MAX_RANK_PERCENT),
        SIMILARITY: (pair for pair, distance in evidence.similar_pairs.items() if distance < threshold),
    }
    return {reason: [[evidence.ids[index] for index in link] for link in links[reason]] for reason in links}


def find_dependent_images(links: Links, splits: Mapping[str, str]) -> dict[str, Dependence]:
    """Return the ids in `splits` that are linked to an image that a model is fitted or selected on before them.

    A val image can depend on train, and any other held-out image on train, val or another held-out split.
    """
    stages = {"": 0, "train": 0, "val": 1}
    dependent: dict[str, Dependence] = {}
    for reason, reason_links in links.items():
        for link in reason_links:
            ids = sorted(
                (name for name in link if name in splits), key=lambda name: (stages.get(splits[name], 2), name)
            )
            source_ids = {splits[name]: name for name in reversed(ids)}
            for name in ids:
                stage = stages.get(splits[name], 2)
                for split in reversed(source_ids):
                    if stage and split != splits[name] and stages.get(split, 2) <= stage:
                        dependent.setdefault(name, Dependence(reason, source_ids[split]))
    return dict(sorted(dependent.items()))


def exceeds_background(linked_count: int, image_count: int) -> bool:
    """Return whether `linked_count` of `image_count` images is more than weak evidence links by chance."""
    return linked_count >= max(MIN_LEAK_COUNT, MIN_LEAK_FRACTION * image_count)


def is_leaking(dependent: Mapping[str, Dependence], image_count: int) -> bool:
    """Return whether `dependent`, in a split of `image_count` images, exceeds what independent images give."""
    return exceeds_background(len(dependent), image_count) or any(
        link.reason not in (ORDER, SIMILARITY) for link in dependent.values()
    )


def count_reasons(dependent: Mapping[str, Dependence]) -> dict[str, int]:
    return dict(Counter(link.reason for link in dependent.values()).most_common())
