name: leaderboard

on:
  push:
    branches: [main]
    paths: ["leaderboard/**", "wastebench/leaderboard/**", "wastebench/reporting/**", "wastebench/metrics/**", "datasets/**", "plugins/suites/**"]

permissions:
  contents: read

concurrency: leaderboard

jobs:
  regenerate:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v7
        with:
          ref: main
          ssh-key: ${{ secrets.LEADERBOARD_DEPLOY_KEY }} # which may push to the protected main
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: pip install -c requirements-dev.lock -r leaderboard/requirements.txt && pip install --no-deps .
      - run: wastebench leaderboard
      - name: Commit the page
        run: |
          git config user.name "github-actions[bot]"
          git config user.email "41898282+github-actions[bot]@users.noreply.github.com"
          git add README.md leaderboard
          git diff --cached --quiet || { git commit -m "Regenerate the leaderboard [skip ci]" && git push; }
      - run: mkdir site && cp leaderboard/index.html site
      - uses: actions/upload-pages-artifact@v5
        with:
          path: site

  publish:
    needs: regenerate
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployed.outputs.page_url }}
    steps:
      - id: deployed
        uses: actions/deploy-pages@v5
