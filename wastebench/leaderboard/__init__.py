"""Submissions, their verification, and the ranking of entries."""
