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

nav:
  - Home: index.md
  - Decide:
      - When PMH helps: when_pmh_helps.md
      - When not to use PMH: when_not.md
      - Which nuisance fits: choosing.md
  - Train:
      - The callback: callback.md
      - Nuisances: nuisances.md
      - Estimating a nuisance: estimate.md
      - Tuning and logged values: tuning.md
      - Several GPUs: multi_gpu.md
      - Sharded models: sharding.md
      - Plain PyTorch and Fabric: plain_pytorch.md
      - Adapters: adapters.md
      - Linear models in scikit-learn: classical.md
      - Moving from matching-pmh: from_matching_pmh.md
  - Judge:
      - Studies and the command line: study.md
      - Your own data: own_data.md
      - How tables are read: tables.md
      - Exporting and predicting: deploying.md
      - A task of your own: own_task.md
      - Baselines: baselines.md
      - Diagnosing a model: diagnose.md
      - Metrics: metrics.md
  - Results:
      - Tasks and results: tasks.md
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
      - The thirteen settings: settings.md
      - The audit: audit.md
      - Performance: performance.md
  - Reference:
      - What is supported: support.md
      - Architecture: architecture.md
      - API:
          - reference/callbacks.md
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
