name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      # Not a path filter, since a required check must report on every pull request.
      - run: git diff --quiet HEAD^1 HEAD -- . ':!leaderboard/submissions' && [ "$GITHUB_EVENT_NAME" = pull_request ] || bash .ci/run
