name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { postgres: 14, loop: asyncio }
          - { postgres: 18, loop: uvloop }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      - run: make install
      - run: |
          bin=$(.venv/bin/python -m asyncpg_resilient.testing ${{ matrix.postgres }})
          echo "PG_BIN=$bin" >> "$GITHUB_ENV"
      - run: make test
        env:
          LOOP: ${{ matrix.loop }}

  extended:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        target: [test-browser, test-dialect, test-ha, soak]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      - run: make ${{ matrix.target }}
