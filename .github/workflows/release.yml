# Builds and tests every file of a release. On a tag, it attaches them to a draft release.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  source:
    name: sdist and pure wheel
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: python -m pip install build twine
      - run: SHAPESAFE_NATIVE=0 python -m build
      - run: twine check --strict dist/*
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: ls "dist/shapesafe-${GITHUB_REF_NAME#v}.tar.gz"
      - run: python -m pip install dist/*.whl
      - run: python tests/installed.py none
      - uses: actions/upload-artifact@v7
        with:
          name: source
          path: dist/*

  wheels:
    name: wheels on ${{ matrix.system }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    steps:
      - uses: actions/checkout@v7
      # pyproject.toml says what it builds, and how it tests each wheel.
      - uses: pypa/cibuildwheel@v4.4.0
      - uses: actions/upload-artifact@v7
        with:
          name: wheels-${{ matrix.system }}
          path: wheelhouse/*.whl

  draft:
    if: github.ref_type == 'tag'
    needs: [source, wheels]
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
