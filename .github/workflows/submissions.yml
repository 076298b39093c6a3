# Until a maintainer approves, only the pull request's submissions are read, by the base branch's verifier.
name: submissions

# No path filter: a required check that never starts would block every other pull request.
on:
  pull_request:
    types: [opened, reopened, synchronize, labeled]

permissions:
  contents: read

jobs:
  verify:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    env:
      # Only the run that the label starts counts, so a later push needs the label again.
      APPROVED: ${{ github.event.action == 'labeled' && github.event.label.name == 'approved' }}
    steps:
      - uses: actions/checkout@v7
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base
          persist-credentials: false
      - uses: actions/checkout@v7
        with:
          path: proposed
          fetch-depth: 2
          persist-credentials: false
      - name: Detect changed paths
        id: changed
        run: |
          git -C proposed diff --quiet HEAD^1 HEAD -- leaderboard/submissions || echo submissions=true >> "$GITHUB_OUTPUT"
          git -C proposed diff --quiet HEAD^1 HEAD -- . ':!leaderboard/submissions/*/*' || echo other=true >> "$GITHUB_OUTPUT"
      - name: Reject other changes in a submission
        if: steps.changed.outputs.submissions && steps.changed.outputs.other && env.APPROVED != 'true'
        run: git -C proposed diff --exit-code --name-only HEAD^1 HEAD -- . ':!leaderboard/submissions/*/*'
      - uses: actions/setup-python@v7
        if: steps.changed.outputs.submissions
        with:
          python-version-file: base/.python-version
      - name: Verify
        if: steps.changed.outputs.submissions
        run: |
          options=(--check --submissions-only --base base)
          if [ "$APPROVED" = true ]; then
            # A maintainer reviewed it, so its own verification records, manifests and verifier are used.
            checked=proposed
            options+=(--approved)
          else
            checked=checked
            cp -RP base checked
            rm -r checked/leaderboard/submissions
            cp -RP proposed/leaderboard/submissions checked/leaderboard/submissions
          fi
          pip install -c "$checked/requirements-dev.lock" -r "$checked/leaderboard/requirements.txt"
          pip install --no-deps "./$checked"
          wastebench leaderboard "${options[@]}" --repo "$checked"
