# Coverage that tests.yml lacks: the torch extra, macOS and Windows. These are not required checks, so they can use a path filter.
name: platforms

on:
  push:
    branches: [main]
    paths-ignore: ["leaderboard/submissions/**", "docs/**"]
  pull_request:
    paths-ignore: ["leaderboard/submissions/**", "docs/**"]

permissions:
  contents: read

jobs:
  hub:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      # The runner has no GPU, and the CUDA wheels take several GB of its disk.
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: pip install tox tox-uv
      - run: tox -e hub

  smoke:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest] # Apple silicon and x64
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      # No lock file: this is the resolution that a user on this platform gets.
      - name: Install
        run: pip install . pytest hypothesis
      - name: Run the README's first command
        run: wastebench evaluate --model random --model colour-rf --dataset demo
      - name: Run the platform-dependent tests
        run: pytest -m "not slow and not network" tests/utils tests/images tests/metrics tests/ingest
