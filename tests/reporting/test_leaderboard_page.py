import re

from tests.helpers import REPOSITORY_ROOT


def test_the_committed_page_has_consecutive_ranks():
    page = (REPOSITORY_ROOT / "leaderboard/README.md").read_text(encoding="utf-8")
    tables = re.findall(r"\n\n(\| # .*?)\n\n", page, re.DOTALL)
    assert tables
    for table in tables:
        ranks = {int(rank) for rank in re.findall(r"^\| (\d+)", table, re.MULTILINE)}
        assert ranks == set(range(1, len(ranks) + 1))
