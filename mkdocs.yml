site_name: lightning_rl
strict: true
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
hooks: [docs/site.py]
exclude_docs: |
  site.py
  __pycache__/
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: deep purple}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: deep purple}
markdown_extensions: [pymdownx.superfences, tables, {toc: {permalink: true}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            filters: ["!^_"]
            docstring_options: {warn_missing_types: false}
not_in_nav: examples/
nav:
  - Overview: index.md
  - Using it:
      - applied.md
      - cli.md
      - agents.md
      - few-frames.md
      - extensions.md
      - environments.md
      - simulators.md
      - several-agents.md
      - lightning.md
      - checkpoints.md
      - collection.md
      - distributed.md
      - offline.md
      - tools.md
      - metrics.md
      - from-sb3.md
  - Extending it:
      - cycle.md
      - writing-an-agent.md
      - writing-an-extension.md
      - architecture.md
  - Reference:
      - reference/agents.md
      - reference/data.md
      - reference/extensions.md
      - reference/authoring.md
      - reference/networks.md
      - reference/maths.md
      - reference/tools.md
      - glossary.md
      - benchmarks.md
      - limits.md
      - CHANGELOG.md
