# These runners have no nvcc and no GPU, so the tests that need one skip, and say so.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    name: make ${{ matrix.targets }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { targets: lint docs dist, python: "3.11" }
          - { targets: test, python: "3.11" }
          - { targets: test-install, python: "3.11" }
          - { targets: test-oldest, python: "3.10" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install the other compilers
        if: matrix.targets == 'test-install'
        run: sudo apt-get update && sudo apt-get install --yes clang g++-aarch64-linux-gnu
      - run: make ${{ matrix.targets }}
