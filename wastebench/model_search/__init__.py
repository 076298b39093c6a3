"""Model selection for `train`: budgets, folds, the comparison of candidates and their schedule."""
