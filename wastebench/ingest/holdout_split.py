"""Assigns stratified, grouped test and validation splits that are stable when images are added or relabelled.

Hash each group to [0, 1) and hold out the groups below the split's fraction. A hash value depends on neither labels nor
other images. Only if a class misses its target by more than the tolerance are the groups nearest the threshold
reassigned.
"""

from collections import Counter
from collections.abc import Mapping

from ..utils.files import hash_bytes

# A class may miss its target by this many groups, and by at most this fraction of the target.
TOLERANCE_GROUPS, TOLERANCE_FRACTION = 3, 1 / 3


def assign_splits(groups: Mapping[str, Counter[str]], fractions: Mapping[str, float]) -> dict[str, str]:
    """Return the split of each of `groups`, given its class counts.

    Each of `fractions` applies to the groups that the earlier splits leave. The remainder is train.
    """
    splits = dict.fromkeys(groups, "train")
    for position, (split, fraction) in enumerate(fractions.items()):
        remaining = {name: labels for name, labels in groups.items() if splits[name] == "train"}
        sampler = _HoldoutSampler(remaining, split, fraction, reserved_count=len(fractions) - position)
        splits |= dict.fromkeys(sampler.select_groups(), split)
    return splits


class _HoldoutSampler:
    def __init__(self, groups: Mapping[str, Counter[str]], split: str, fraction: float, reserved_count: int) -> None:
        self._class_counts = groups
        self._fraction = fraction
        self._hash_values = {name: int(hash_bytes(f"{split} {name}".encode())[:12], 16) / 16**12 for name in groups}
        self._group_counts = Counter(label for labels in groups.values() for label in labels)
        # Each class reserves a group for every later split or, if it has too few, one for training.
        self._capacity = {
            label: max(count - reserved_count, min(1, count - 1)) for label, count in self._group_counts.items()
        }
        self._selected: set[str] = set()
        self._selected_counts: Counter[str] = Counter()

    def select_groups(self) -> set[str]:
        """Return the held-out groups. A group's stratum is its rarest class, and rarer strata are filled first."""
        totals: Counter[str] = Counter()
        rarity = {label: (count, label) for label, count in self._group_counts.items()}
        strata: dict[str, list[str]] = {}
        for name in sorted(self._hash_values, key=lambda name: (self._hash_values[name], name)):
            totals.update(self._class_counts[name])
            strata.setdefault(min(self._class_counts[name], key=rarity.__getitem__), []).append(name)
        for label in sorted(strata, key=rarity.__getitem__):
            self._fill_stratum(label, strata[label], totals[label])
        return self._selected

    def _fill_stratum(self, label: str, members: list[str], total: int) -> None:
        target = self._fraction * total
        tolerance = min(TOLERANCE_GROUPS * total / self._group_counts[label], TOLERANCE_FRACTION * target)
        for name in members:
            if self._hash_values[name] < self._fraction and self._can_select(name):
                self._toggle_group(name, 1)
        for name in reversed(members):
            excess = self._selected_counts[label] - target
            if name in self._selected and excess > max(tolerance, self._class_counts[name][label] / 2):
                self._toggle_group(name, -1)
        for name in members:
            deficit = target - self._selected_counts[label]
            if deficit > max(tolerance, self._class_counts[name][label] / 2) and self._can_select(name):
                self._toggle_group(name, 1)
        if not self._selected_counts[label] and (candidates := [name for name in members if self._can_select(name)]):
            self._toggle_group(min(candidates, key=lambda name: self._class_counts[name][label]), 1)

    def _can_select(self, name: str) -> bool:
        return name not in self._selected and all(self._capacity[label] > 0 for label in self._class_counts[name])

    def _toggle_group(self, name: str, direction: int) -> None:
        self._selected ^= {name}
        for label, count in self._class_counts[name].items():
            self._selected_counts[label] += direction * count
            self._capacity[label] -= direction
