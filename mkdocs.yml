site_name: steady-trainer
use_directory_urls: false # so that site/index.html works without a server
hooks: [docs/build_site.py]
exclude_docs: |
  build_site.py
  __pycache__/
not_in_nav: examples/*
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - Home: index.md
  - Learn: [tutorial.md, recipes.md]
  - Write a job: [steps.md, evaluation.md, settings.md, hooks.md, language-models.md, processes.md]
  - Run it: [checks.md, resume.md, long-runs.md, dashboards.md, command-line.md, tuning.md, sharing.md]
  - Switch: [coqui.md, coming-from.md]
  - Reference:
      - reference/trainer.md
      - reference/models.md
      - reference/hooks.md
      - reference/schedules.md
      - reference/logging.md
      - reference/coqui.md
  - Project: [performance.md, architecture.md, CHANGELOG.md]
