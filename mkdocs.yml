site_name: pmh-lightning
site_dir: build/site
use_directory_urls: false  # so that the built site opens from a folder, with no server
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false  # the site loads nothing from other hosts
  features: [content.code.copy, navigation.sections, navigation.footer]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as GitHub makes anchors

hooks: [docs/notebook_pages.py]
watch: [notebooks]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/reference/docstrings.py]
            filters: public
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_source: false
            show_bases: false
            show_root_toc_entry: false
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/own_module.md
      - tutorials/diagnosis.md
      - tutorials/second_instrument.md
      - tutorials/deployment.md
      - tutorials/images.md
      - tutorials/text.md
      - tutorials/hugging_face.md
      - tutorials/several_gpus.md
  - How-to guides:
      - nuisances.md
      - deployment.md
      - estimate.md
      - tuning.md
      - study.md
      - own_data.md
      - own_task.md
      - deploying.md
      - diagnose.md
      - adapters.md
      - classical.md
      - multi_gpu.md
      - plain_pytorch.md
      - from_matching_pmh.md
  - Explanation:
      - when_pmh_helps.md
      - when_not.md
      - callback.md
      - performance.md
      - architecture.md
      - tasks.md
      - Each task:
          - tasks/chestxray.md
          - tasks/cifar10.md
          - tasks/cifar10_vit.md
          - tasks/coco_pose.md
          - tasks/depth.md
          - tasks/digits.md
          - tasks/har.md
          - tasks/imagenet.md
          - tasks/librispeech.md
          - tasks/market1501.md
          - tasks/office.md
          - tasks/poj104.md
          - tasks/proteins.md
          - tasks/qm9.md
          - tasks/preference.md
          - tasks/segmentation.md
          - tasks/sst2.md
          - tasks/stl10.md
          - tasks/images.md
      - settings.md
      - audit.md
  - Reference:
      - glossary.md
      - baselines.md
      - metrics.md
      - tables.md
      - support.md
      - models.md
      - API:
          - reference/callbacks.md
          - reference/training.md
          - reference/nuisance.md
          - reference/estimate.md
          - reference/penalty.md
          - reference/metrics.md
          - reference/study.md
          - reference/serving.md
          - reference/classical.md
          - reference/diagnosis.md
          - reference/adapters.md
          - reference/cli.md
          - reference/errors.md
          - reference/tasks.md
