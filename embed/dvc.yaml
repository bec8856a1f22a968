# Each stage lists exactly the code, artifacts and parameters that it uses; a test holds it to that.
stages:
  resolve:
    desc: Check every parameter, and pin the model and data
    cmd: python -m stages.embed.resolve
    always_changed: true
    deps:
      - stages/embed/resolve.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/artifacts.py
      - stages/core/digests.py
      - stages/core/embedding/__init__.py
      - stages/core/embedding/paths.py
      - stages/core/embedding/schema.py
      - stages/core/embedding/searches.py
      - stages/core/embedding/triplets.py
      - stages/core/errors.py
      - stages/core/extras.py
      - stages/core/interrupts.py
      - stages/core/jsonfiles.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pinning.py
      - stages/core/pins.py
      - stages/core/processes.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/shapes.py
      - stages/core/sources.py
      - stages/core/tables.py
      - stages/core/textfiles.py
      - stages/core/yamlfiles.py
      - stages/embed/__init__.py
    params:
      - params.yaml:
    outs:
      - out/pins/cases.json
      - out/pins/data.json
      - out/pins/model.json

  cases:
    desc: Read all that the model is scored on
    cmd: python -m stages.embed.cases
    deps:
      - out/pins/cases.json
      - out/pins/model.json
      - stages/embed/cases.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/artifacts.py
      - stages/core/digests.py
      - stages/core/embedding/__init__.py
      - stages/core/embedding/cases.py
      - stages/core/embedding/paths.py
      - stages/core/embedding/schema.py
      - stages/core/embedding/searches.py
      - stages/core/embedding/triplets.py
      - stages/core/errors.py
      - stages/core/interrupts.py
      - stages/core/jsonfiles.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/shapes.py
      - stages/core/sources.py
      - stages/core/tables.py
      - stages/core/textfiles.py
      - stages/core/yamlfiles.py
      - stages/embed/__init__.py
    params:
      - evaluate
    outs:
      - out/cases
      - out/interim_cases

  tokenize:
    desc: Download the model, and turn the triplets into tokens
    cmd: python -m stages.embed.tokenize
    deps:
      - out/pins/data.json
      - out/pins/model.json
      - stages/embed/tokenize.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/artifacts.py
      - stages/core/batches.py
      - stages/core/chats.py
      - stages/core/digests.py
      - stages/core/embedding/__init__.py
      - stages/core/embedding/bases.py
      - stages/core/embedding/embedder.py
      - stages/core/embedding/paths.py
      - stages/core/embedding/prompting.py
      - stages/core/embedding/schema.py
      - stages/core/embedding/triplets.py
      - stages/core/encoding.py
      - stages/core/errors.py
      - stages/core/examples.py
      - stages/core/interrupts.py
      - stages/core/jsonfiles.py
      - stages/core/models.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/shapes.py
      - stages/core/sources.py
      - stages/core/tables.py
      - stages/core/textfiles.py
      - stages/core/yamlfiles.py
      - stages/embed/__init__.py
    params:
      - data
      - lora.target_modules
      - prompts
    outs:
      - out/prompter
      - out/tokens

  evaluate_initial:
    desc: Score the untuned base
    cmd: python -m stages.embed.evaluate_initial
    deps:
      - out/cases
      - out/pins/model.json
      - out/prompter
      - stages/embed/evaluate_initial.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/artifacts.py
      - stages/core/batches.py
      - stages/core/chats.py
      - stages/core/digests.py
      - stages/core/embedding/__init__.py
      - stages/core/embedding/bases.py
      - stages/core/embedding/cases.py
      - stages/core/embedding/embedder.py
      - stages/core/embedding/judging.py
      - stages/core/embedding/paths.py
      - stages/core/embedding/prompting.py
      - stages/core/embedding/schema.py
      - stages/core/embedding/searches.py
      - stages/core/embedding/torch_embedder.py
      - stages/core/embedding/triplets.py
      - stages/core/encoding.py
      - stages/core/errors.py
      - stages/core/examples.py
      - stages/core/interrupts.py
      - stages/core/jsonfiles.py
      - stages/core/models.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/scores.py
      - stages/core/shapes.py
      - stages/core/sources.py
      - stages/core/tables.py
      - stages/core/textfiles.py
      - stages/core/yamlfiles.py
      - stages/embed/__init__.py
    params:
      - lora.base
      - runtime
    outs:
      - out/initial_evaluation

  finetune:
    desc: Tune the adapter, and keep the best
    cmd: python -m stages.embed.finetune
    deps:
      - out/interim_cases
      - out/pins/model.json
      - out/prompter
      - out/tokens
      - stages/embed/finetune.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/allocator.py
      - stages/core/artifacts.py
      - stages/core/batches.py
      - stages/core/charts.py
      - stages/core/chats.py
      - stages/core/checkpoints.py
      - stages/core/compressed.py
      - stages/core/digests.py
      - stages/core/embedding/__init__.py
      - stages/core/embedding/bases.py
      - stages/core/embedding/cases.py
      - stages/core/embedding/contrast.py
      - stages/core/embedding/embedder.py
      - stages/core/embedding/judging.py
      - stages/core/embedding/paths.py
      - stages/core/embedding/prompting.py
      - stages/core/embedding/schema.py
      - stages/core/embedding/searches.py
      - stages/core/embedding/torch_embedder.py
      - stages/core/embedding/triplets.py
      - stages/core/encoding.py
      - stages/core/errors.py
      - stages/core/examples.py
      - stages/core/grids.py
      - stages/core/history.py
      - stages/core/interrupts.py
      - stages/core/jsonfiles.py
      - stages/core/launching.py
      - stages/core/layouts.py
      - stages/core/learner.py
      - stages/core/lora.py
      - stages/core/masters.py
      - stages/core/models.py
      - stages/core/optimizing.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/processes.py
      - stages/core/quantizers.py
      - stages/core/ranks.py
      - stages/core/resuming.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/scores.py
      - stages/core/shapes.py
      - stages/core/sharding.py
      - stages/core/snapshots.py
      - stages/core/sources.py
      - stages/core/tables.py
      - stages/core/textfiles.py
      - stages/core/tracking.py
      - stages/core/trainer.py
      - stages/core/yamlfiles.py
      - stages/embed/__init__.py
    params:
      - finetune
      - lora
      - lr
      - runtime
      - seed
    outs:
      - out/adapter
    plots:
      - metrics/loss.csv:
          cache: false
          x: step
          y: loss
          title: Training loss
          y_label: Loss per triplet
      - metrics/validation.csv:
          cache: false
          x: step
          y: loss
          title: Validation loss
          y_label: Loss per triplet

  evaluate_adapter:
    desc: Score the base with its adapter
    cmd: python -m stages.embed.evaluate_adapter
    deps:
      - out/adapter
      - out/cases
      - out/pins/model.json
      - out/prompter
      - stages/embed/evaluate_adapter.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/artifacts.py
      - stages/core/batches.py
      - stages/core/chats.py
      - stages/core/digests.py
      - stages/core/embedding/__init__.py
      - stages/core/embedding/bases.py
      - stages/core/embedding/cases.py
      - stages/core/embedding/embedder.py
      - stages/core/embedding/judging.py
      - stages/core/embedding/paths.py
      - stages/core/embedding/prompting.py
      - stages/core/embedding/schema.py
      - stages/core/embedding/searches.py
      - stages/core/embedding/torch_embedder.py
      - stages/core/embedding/triplets.py
      - stages/core/encoding.py
      - stages/core/errors.py
      - stages/core/examples.py
      - stages/core/interrupts.py
      - stages/core/jsonfiles.py
      - stages/core/models.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/scores.py
      - stages/core/shapes.py
      - stages/core/sources.py
      - stages/core/tables.py
      - stages/core/textfiles.py
      - stages/core/yamlfiles.py
      - stages/embed/__init__.py
    params:
      - runtime
    outs:
      - out/adapter_evaluation

  export_tuned:
    desc: Merge the adapter, and export the model
    cmd: python -m stages.embed.export_tuned
    deps:
      - out/adapter
      - out/pins/model.json
      - out/prompter
      - stages/embed/export_tuned.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/artifacts.py
      - stages/core/batches.py
      - stages/core/chats.py
      - stages/core/digests.py
      - stages/core/embedding/__init__.py
      - stages/core/embedding/bases.py
      - stages/core/embedding/converting.py
      - stages/core/embedding/embedder.py
      - stages/core/embedding/paths.py
      - stages/core/embedding/prompting.py
      - stages/core/embedding/schema.py
      - stages/core/embedding/torch_embedder.py
      - stages/core/embedding/triplets.py
      - stages/core/encoding.py
      - stages/core/errors.py
      - stages/core/examples.py
      - stages/core/interrupts.py
      - stages/core/jsonfiles.py
      - stages/core/layouts.py
      - stages/core/models.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/shapes.py
      - stages/core/sources.py
      - stages/core/tables.py
      - stages/core/textfiles.py
      - stages/core/yamlfiles.py
      - stages/embed/__init__.py
    params:
      - export
    outs:
      - out/tuned_model

  evaluate_tuned:
    desc: Score the export
    cmd: python -m stages.embed.evaluate_tuned
    deps:
      - out/cases
      - out/pins/model.json
      - out/tuned_model
      - stages/embed/evaluate_tuned.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/artifacts.py
      - stages/core/digests.py
      - stages/core/embedding/__init__.py
      - stages/core/embedding/cases.py
      - stages/core/embedding/embedder.py
      - stages/core/embedding/judging.py
      - stages/core/embedding/paths.py
      - stages/core/embedding/schema.py
      - stages/core/embedding/searches.py
      - stages/core/embedding/triplets.py
      - stages/core/errors.py
      - stages/core/interrupts.py
      - stages/core/jsonfiles.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/scores.py
      - stages/core/shapes.py
      - stages/core/sources.py
      - stages/core/tables.py
      - stages/core/textfiles.py
      - stages/core/yamlfiles.py
      - stages/embed/__init__.py
    outs:
      - out/evaluation

  export:
    desc: Put the export and its model card together
    cmd: python -m stages.embed.export
    deps:
      - out/adapter_evaluation
      - out/evaluation
      - out/initial_evaluation
      - out/pins/model.json
      - out/tuned_model
      - stages/core/templates/base.md
      - stages/core/templates/embedding_card.md
      - stages/embed/export.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/artifacts.py
      - stages/core/cards.py
      - stages/core/charts.py
      - stages/core/digests.py
      - stages/core/embedding/__init__.py
      - stages/core/embedding/cases.py
      - stages/core/embedding/embedder.py
      - stages/core/embedding/judging.py
      - stages/core/embedding/paths.py
      - stages/core/embedding/report.py
      - stages/core/embedding/schema.py
      - stages/core/embedding/searches.py
      - stages/core/embedding/triplets.py
      - stages/core/errors.py
      - stages/core/interrupts.py
      - stages/core/jsonfiles.py
      - stages/core/pages.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/scores.py
      - stages/core/shapes.py
      - stages/core/sources.py
      - stages/core/tables.py
      - stages/core/textfiles.py
      - stages/core/yamlfiles.py
      - stages/embed/__init__.py
    params:
      - data
      - evaluate
      - export
      - finetune
      - lora
      - lr
      - model
      - prompts
      - seed
    outs:
      - out/model

  evaluate:
    desc: Set all scores side by side, as metrics and as a report
    cmd: python -m stages.embed.evaluate
    deps:
      - metrics/loss.csv
      - metrics/validation.csv
      - out/adapter_evaluation
      - out/cases
      - out/evaluation
      - out/initial_evaluation
      - out/model
      - out/pins/model.json
      - stages/core/templates/base.html
      - stages/core/templates/embedding_report.html
      - stages/embed/evaluate.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/artifacts.py
      - stages/core/charts.py
      - stages/core/digests.py
      - stages/core/embedding/__init__.py
      - stages/core/embedding/cases.py
      - stages/core/embedding/embedder.py
      - stages/core/embedding/judging.py
      - stages/core/embedding/paths.py
      - stages/core/embedding/report.py
      - stages/core/embedding/schema.py
      - stages/core/embedding/searches.py
      - stages/core/embedding/triplets.py
      - stages/core/errors.py
      - stages/core/interrupts.py
      - stages/core/jsonfiles.py
      - stages/core/pages.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/scores.py
      - stages/core/shapes.py
      - stages/core/sources.py
      - stages/core/tables.py
      - stages/core/textfiles.py
      - stages/core/tracking.py
      - stages/core/yamlfiles.py
      - stages/embed/__init__.py
    outs:
      - out/report.html
    metrics:
      - metrics/eval.json:
          cache: false
