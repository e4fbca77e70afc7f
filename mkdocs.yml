site_name: shapesafe
site_description: Fused PyTorch kernels that end shape, mask and meta-tensor crashes
use_directory_urls: false  # So that site/index.html works without a server.
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Home: index.md
  - Installing: installing.md
  - Which fix?: errors.md
  - Explaining a crash: explain.md
  - Sizes:
      - cat and add: align.md
      - any_size and collate: sizes.md
      - patch: patch.md
  - Padding:
      - Masks: masks.md
      - skip_padding: padding.md
      - batch_invariant: batches.md
  - Weights:
      - materialize: weights.md
      - Checkpoint files: checkpoints.md
  - Look up:
      - API reference: api.md
      - Replacing a hand-written fix: migrating.md
      - Benchmarks: benchmarks.md
      - Changelog: CHANGELOG.md
  - Developing:
      - Contributing: CONTRIBUTING.md
      - Architecture: architecture.md
      - GPU code: gpu.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight: { pygments_lang_class: true }
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 3
            line_length: 88
            members_order: source
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
