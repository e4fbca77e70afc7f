# shapesafe uses private names of torch and of transformers. This finds a change before its release.
name: Nightly builds

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.library }}
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - library: torch
            packages: --pre torch torchvision --index-url https://download.pytorch.org/whl/nightly/cpu
          - library: transformers
            packages: git+https://github.com/huggingface/transformers
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: make build
      - run: .venv/bin/python -m pip install --upgrade ${{ matrix.packages }}
      - name: Fail if pip kept a release
        run: .venv/bin/python -m pip show ${{ matrix.library }} | grep "^Version.*dev"
      - run: make test
