"""Dataset audits: duplicate detection, group inference and label errors."""
