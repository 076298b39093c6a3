"""Class descriptions: the text prompts of zero-shot models."""

from collections.abc import Sequence
from pathlib import Path

from ..utils.class_names import match_class_name
from ..utils.errors import format_suggestion, format_truncated_list
from ..utils.tables import read_table

COLUMNS = (("class", "class_name", "label", "category", "name"), ("description", "descriptions", "prompt", "text"))
# Word processors insert typographic quotes and dashes, which tokenize differently from ASCII ones.
ASCII_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")


def read_descriptions(file: Path, class_names: Sequence[str]) -> dict[str, list[str]]:
    """Read a CSV file with the columns `class` and `description`. A class may have several rows, or none."""
    table = read_table(file, COLUMNS)
    names, texts = (next(table.columns[name] for name in aliases if name in table.columns) for aliases in COLUMNS)
    descriptions: dict[str, list[str]] = {}
    for row, (name, text) in enumerate(zip(names, texts, strict=True)):
        if not name:
            raise table.make_error(row, "this description has no class. Give the class on every row.")
        if (class_name := match_class_name(name, class_names)) is None:
            suggestion, choices = format_suggestion(name, class_names), format_truncated_list(class_names, 12)
            raise table.make_error(row, f"the dataset has no class {name!r}.{suggestion} It has {choices}.")
        if not text:
            raise table.make_error(row, f"{name} has no description. Write one, or remove the row.")
        class_descriptions = descriptions.setdefault(class_name, [])
        if (description := " ".join(text.translate(ASCII_PUNCTUATION).split())) not in class_descriptions:
            class_descriptions.append(description)
    return descriptions
