name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    name: Lint, types, manual and tests on Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run

  lower-bounds:
    name: The library's tests at the lower bounds
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install uv
      - name: Install the oldest versions that pyproject.toml allows
        run: |
          uv venv
          uv pip install --resolution lowest-direct -e ".[vision,graph,text,tables,onnx,code,speech]"
      # The tools have no lower bounds. Without the flag, uv keeps what is installed and adds the newest of the rest.
      - name: Install the tools
        run: uv pip install -e ".[dev]"
      - run: .venv/bin/pytest -n 2 --ignore tests/tasks --ignore tests/docs
