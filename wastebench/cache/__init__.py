"""The cache of features and trained states, and the time that they took to compute."""
