"""Run identity: digests of code, parameters and data, and staleness."""
