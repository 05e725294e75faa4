site_name: samestep
strict: true
theme:
  name: readthedocs
hooks: [docs/collect_errors.py]
exclude_docs: "*.py"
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
  - Start: index.md
  - The promise: promise.md
  - Choosing micro_batches: micro-batches.md
  - Moving a script: migrating.md
  - transformers and TRL: transformers.md
  - Training:
      - The step: step.md
      - Optimizers and schedules: optimizers.md
      - Precision and modes: precision.md
      - GPUs: gpus.md
      - Sharding a large model: sharding.md
      - Scaler: scaler.md
      - Trainer and hooks: hooks.md
  - Data:
      - Loading: data.md
      - Samplers, lengths and packing: batching.md
      - Streams: streams.md
      - Shards: shards.md
      - Curriculum: curriculum.md
  - Running:
      - Launchers: launchers.md
      - Failures: failures.md
      - Checkpoints: checkpoints.md
      - Verify and replay: verify.md
  - Troubleshooting: troubleshooting.md
  - Reference:
      - API: api.md
      - Checkpoint format: checkpoint-format.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
