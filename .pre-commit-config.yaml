# The hook calls make, so it runs the same tools and versions as CI.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        pass_filenames: false
        types_or: [python, c++, cuda, toml]
