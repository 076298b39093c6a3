"""The HEAD of BACKBONE-HEAD: classifiers on a backbone's features. A head's docstring is its description."""
