# This workflow has not run yet. `.ci/run` has, and the Windows tests have under Wine.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The cache tests mount folders and change owners.
      - run: sudo env "PATH=$PATH" .ci/run

  windows:
    runs-on: windows-latest
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -e '.[test]'
      # With CI set, a test that needs Linux would fail and not skip.
      - run: CI='' pytest -n auto -m "not gpu and not simulator"

  gpu:
    # By hand only: a self-hosted runner must not run a stranger's pull request.
    if: github.event_name == 'workflow_dispatch'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m venv .venv && .venv/bin/pip install -e '.[test]'
      - run: .venv/bin/gpuguard selftest
      - run: .venv/bin/pytest -m gpu
      - run: .venv/bin/python benchmarks/run.py && .venv/bin/python benchmarks/models.py
