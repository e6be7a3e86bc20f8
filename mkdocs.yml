site_name: tutee
site_description: Turn a folder of unlabelled images into a trained vision backbone, with evidence that it is good.
site_dir: build/site
strict: true
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, examples, src]

hooks:
  - docs/outside_pages.py

theme:
  name: material
  # The theme would otherwise fetch its fonts from another host.
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: |
  /examples/
  /src/

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            # One line of a docstring may describe several arguments.
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            filters: public
            members_order: __all__
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: README.md
  - Guides:
      - adapting.md
      - fitting.md
      - anomalies.md
      - boxes.md
      - tables.md
      - cleaning.md
      - training.md
      - methods.md
      - networks.md
      - data.md
      - evaluation.md
      - using.md
      - outputs.md
      - devices.md
      - align.md
      - troubleshooting.md
  - Reference:
      - reference.md
      - settings.md
      - performance.md
      - results.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - architecture.md
