# These runners have no nvcc and no GPU, so the tests that need one skip, and say so.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    name: make ${{ matrix.targets }}
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { targets: lint docs, python: "3.11" }
          - { targets: test, python: "3.11" }
          - { targets: test-install, python: "3.11" }
          - { targets: test-oldest, python: "3.10" }
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - name: Install another compiler
        if: matrix.targets == 'test-install'
        run: sudo apt-get update && sudo apt-get install --yes clang
      - run: make ${{ matrix.targets }}

  other-systems:
    name: ${{ matrix.system }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest, ubuntu-24.04-arm]
    env:
      SHAPESAFE_STRICT_BUILD: "1"
      PYTHONUTF8: "1" # The tests read the manual and the sources.
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: python -m pip install ".[test]"
      - run: python tests/installed.py cpu
      - name: Build in the checkout, from which the tests import
        run: python setup.py build_ext --inplace
      - run: python -m pytest -q --quick
