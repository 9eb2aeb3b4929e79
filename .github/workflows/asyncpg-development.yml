# The package uses private names of asyncpg. This workflow detects a change to them before
# asyncpg releases it.
name: asyncpg development branch

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  contract:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      - run: make install
      - run: >-
          .venv/bin/pip install --force-reinstall --no-deps
          git+https://github.com/MagicStack/asyncpg.git@master
      - run: |
          bin=$(.venv/bin/python -m asyncpg_resilient.testing 18)
          echo "PG_BIN=$bin" >> "$GITHUB_ENV"
      - run: .venv/bin/pytest tests/contract
