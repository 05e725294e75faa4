site_name: samestep
strict: true
theme:
  name: readthedocs
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Start:
      - index.md
      - promise.md
      - micro-batches.md
      - migrating.md
      - ranks.md
      - transformers.md
      - trl.md
      - lightning.md
      - accelerate.md
  - Training:
      - step.md
      - optimizers.md
      - precision.md
      - gpus.md
      - sharding.md
      - hooks.md
  - Data:
      - data.md
      - batching.md
      - streams.md
      - shards.md
      - curriculum.md
  - Running:
      - launchers.md
      - hosts.md
      - checkpoints.md
      - verify.md
      - troubleshooting.md
  - Reference:
      - glossary.md
      - api.md
      - commands.md
      - limits.md
      - compatibility.md
      - security.md
      - process.md
      - checkpoint-format.md
      - benchmarks.md
      - architecture.md
