"""General utilities that are independent of models and datasets."""
