# Each stage lists exactly the code, artifacts and parameters that it uses; a test holds it to that.
stages:
  resolve:
    desc: Check every parameter, and pin the models and data
    cmd: python -m stages.resolve
    always_changed: true
    deps:
      - stages/resolve.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/artifacts.py
      - stages/core/digests.py
      - stages/core/errors.py
      - stages/core/extras.py
      - stages/core/harness.py
      - stages/core/interrupts.py
      - stages/core/jsonfiles.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pinning.py
      - stages/core/pins.py
      - stages/core/processes.py
      - stages/core/readers.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/shapes.py
      - stages/core/sources.py
      - stages/core/tables.py
      - stages/core/textfiles.py
      - stages/core/wwb_package.py
      - stages/core/yamlfiles.py
    params:
      - params.yaml:
    outs:
      - out/pins/data.json
      - out/pins/lm_eval.json
      - out/pins/model.json
      - out/pins/selection_encoder.json
      - out/pins/selection_prompts.json
      - out/pins/teacher.json
      - out/pins/wwb_encoder.json
      - out/pins/wwb_prompts.json
      - out/settings/lm_eval.json
      - out/settings/speed.json

  preflight:
    desc: Download the models, and refuse one that would fail later
    cmd: python -m stages.preflight
    deps:
      - out/pins/model.json
      - out/pins/teacher.json
      - stages/preflight.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/artifacts.py
      - stages/core/batches.py
      - stages/core/chats.py
      - stages/core/digests.py
      - stages/core/disk.py
      - stages/core/encoding.py
      - stages/core/errors.py
      - stages/core/examples.py
      - stages/core/interrupts.py
      - stages/core/ir.py
      - stages/core/models.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/textfiles.py
      - stages/core/vocabularies.py
      - stages/core/wiring.py
      - stages/core/yamlfiles.py
    params:
      - data.samples
      - data.seqlen
      - data.source
      - finetune.objective
      - rotate.method
    outs:
      - out/preflight

  corpus:
    desc: Deal the sources into train, validation and test rows, or have the model write them
    cmd: python -m stages.corpus
    deps:
      - out/pins/data.json
      - out/pins/model.json
      - out/preflight
      - stages/corpus.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/artifacts.py
      - stages/core/attention.py
      - stages/core/batches.py
      - stages/core/chats.py
      - stages/core/digests.py
      - stages/core/encoding.py
      - stages/core/errors.py
      - stages/core/examples.py
      - stages/core/generation.py
      - stages/core/interrupts.py
      - stages/core/jsonfiles.py
      - stages/core/models.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/readers.py
      - stages/core/rows.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/shapes.py
      - stages/core/sources.py
      - stages/core/splitting.py
      - stages/core/tables.py
      - stages/core/textfiles.py
      - stages/core/units.py
      - stages/core/yamlfiles.py
    params:
      - data
      - runtime
      - seed
    outs:
      - out/corpus

  tokenize:
    desc: Turn the rows into token sequences
    cmd: python -m stages.tokenize
    deps:
      - out/corpus
      - out/pins/model.json
      - out/pins/teacher.json
      - stages/tokenize.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/artifacts.py
      - stages/core/chats.py
      - stages/core/digests.py
      - stages/core/disk.py
      - stages/core/encoding.py
      - stages/core/errors.py
      - stages/core/examples.py
      - stages/core/interrupts.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/rows.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/textfiles.py
      - stages/core/yamlfiles.py
    params:
      - data.seqlen
      - finetune.objective
    outs:
      - out/tokens

  references:
    desc: Record the float model's answers to the evaluation prompts
    cmd: python -m stages.references
    deps:
      - out/pins/model.json
      - out/pins/wwb_prompts.json
      - out/preflight
      - stages/references.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/answers.py
      - stages/core/artifacts.py
      - stages/core/attention.py
      - stages/core/batches.py
      - stages/core/chats.py
      - stages/core/digests.py
      - stages/core/encoding.py
      - stages/core/errors.py
      - stages/core/examples.py
      - stages/core/generation.py
      - stages/core/interrupts.py
      - stages/core/jsonfiles.py
      - stages/core/models.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/readers.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/shapes.py
      - stages/core/sources.py
      - stages/core/tables.py
      - stages/core/textfiles.py
      - stages/core/wwb_package.py
      - stages/core/yamlfiles.py
    params:
      - runtime
      - wwb.batch_size
      - wwb.engine
      - wwb.max_new_tokens
      - wwb.samples
    outs:
      - out/references

  selection:
    desc: Record its answers to the selection prompts, if they are needed
    cmd: python -m stages.selection
    deps:
      - out/pins/model.json
      - out/pins/selection_encoder.json
      - out/pins/selection_prompts.json
      - out/preflight
      - stages/selection.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/answers.py
      - stages/core/artifacts.py
      - stages/core/attention.py
      - stages/core/batches.py
      - stages/core/chats.py
      - stages/core/digests.py
      - stages/core/encoding.py
      - stages/core/errors.py
      - stages/core/examples.py
      - stages/core/generation.py
      - stages/core/interrupts.py
      - stages/core/jsonfiles.py
      - stages/core/models.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/readers.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/shapes.py
      - stages/core/sources.py
      - stages/core/tables.py
      - stages/core/textfiles.py
      - stages/core/yamlfiles.py
    params:
      - runtime
      - selection.batch_size
      - selection.max_new_tokens
      - selection.samples
    outs:
      - out/selection

  teacher:
    desc: Cache the teacher's last hidden states and its head
    cmd: python -m stages.teacher
    deps:
      - out/pins/model.json
      - out/pins/teacher.json
      - out/tokens
      - stages/teacher.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/artifacts.py
      - stages/core/batches.py
      - stages/core/digests.py
      - stages/core/disk.py
      - stages/core/errors.py
      - stages/core/examples.py
      - stages/core/heads.py
      - stages/core/interrupts.py
      - stages/core/launching.py
      - stages/core/models.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/processes.py
      - stages/core/ranks.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/sharding.py
      - stages/core/targets.py
      - stages/core/teaching.py
      - stages/core/textfiles.py
      - stages/core/yamlfiles.py
    params:
      - finetune.objective
      - runtime
      - teacher
    outs:
      - out/teacher:
          push: false  # large, and cheaper to recompute than to move
      - out/teacher_test

  rotate:
    desc: Draw or learn the rotations that precede quantization
    cmd: python -m stages.rotate
    deps:
      - out/pins/model.json
      - out/teacher
      - out/tokens
      - stages/rotate.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/allocator.py
      - stages/core/artifacts.py
      - stages/core/batches.py
      - stages/core/cayley.py
      - stages/core/charts.py
      - stages/core/checkpoints.py
      - stages/core/compressed.py
      - stages/core/digests.py
      - stages/core/distillation.py
      - stages/core/errors.py
      - stages/core/examples.py
      - stages/core/grids.py
      - stages/core/hadamard.py
      - stages/core/heads.py
      - stages/core/history.py
      - stages/core/interrupts.py
      - stages/core/launching.py
      - stages/core/layouts.py
      - stages/core/learner.py
      - stages/core/losses.py
      - stages/core/models.py
      - stages/core/optimizing.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/processes.py
      - stages/core/quantizers.py
      - stages/core/ranks.py
      - stages/core/resuming.py
      - stages/core/rotating.py
      - stages/core/rotations.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/sharding.py
      - stages/core/simulation.py
      - stages/core/snapshots.py
      - stages/core/supervision.py
      - stages/core/targets.py
      - stages/core/tasks.py
      - stages/core/textfiles.py
      - stages/core/tracking.py
      - stages/core/trainer.py
      - stages/core/vocabularies.py
      - stages/core/wiring.py
      - stages/core/yamlfiles.py
    params:
      - compress.group_size
      - compress.mode
      - finetune.objective
      - rotate
      - runtime
      - seed
    outs:
      - out/rotation

  compress:
    desc: Round the weights, and fit the fake quantizers
    cmd: python -m stages.compress
    deps:
      - out/pins/model.json
      - out/rotation
      - out/tokens
      - stages/compress.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/allocator.py
      - stages/core/artifacts.py
      - stages/core/batches.py
      - stages/core/blocks.py
      - stages/core/compressed.py
      - stages/core/compression.py
      - stages/core/digests.py
      - stages/core/errors.py
      - stages/core/examples.py
      - stages/core/gptq.py
      - stages/core/grids.py
      - stages/core/hadamard.py
      - stages/core/heads.py
      - stages/core/interrupts.py
      - stages/core/layouts.py
      - stages/core/models.py
      - stages/core/moments.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/quantizers.py
      - stages/core/rotations.py
      - stages/core/rounding.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/sensitivity.py
      - stages/core/textfiles.py
      - stages/core/twins.py
      - stages/core/wiring.py
      - stages/core/yamlfiles.py
    params:
      - compress
      - runtime
      - seed
    outs:
      - out/compressed

  export_initial:
    desc: Export the untuned model
    cmd: python -m stages.export_initial
    deps:
      - out/compressed
      - out/pins/model.json
      - out/tokens
      - stages/export_initial.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/adapters.py
      - stages/core/artifacts.py
      - stages/core/batches.py
      - stages/core/chats.py
      - stages/core/compressed.py
      - stages/core/digests.py
      - stages/core/encoding.py
      - stages/core/errors.py
      - stages/core/examples.py
      - stages/core/exporting.py
      - stages/core/frozen.py
      - stages/core/grids.py
      - stages/core/interrupts.py
      - stages/core/ir.py
      - stages/core/layouts.py
      - stages/core/learner.py
      - stages/core/masters.py
      - stages/core/models.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/quantizers.py
      - stages/core/ranks.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/sharding.py
      - stages/core/student.py
      - stages/core/textfiles.py
      - stages/core/yamlfiles.py
    outs:
      - out/initial_model

  evaluate_initial:
    desc: Score the untuned export
    cmd: python -m stages.evaluate_initial
    deps:
      - out/initial_model
      - out/pins/model.json
      - out/pins/wwb_encoder.json
      - out/references
      - out/teacher_test
      - out/tokens
      - stages/evaluate_initial.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/answers.py
      - stages/core/artifacts.py
      - stages/core/attention.py
      - stages/core/batches.py
      - stages/core/chats.py
      - stages/core/digests.py
      - stages/core/encoding.py
      - stages/core/errors.py
      - stages/core/evaluation.py
      - stages/core/examples.py
      - stages/core/fidelity.py
      - stages/core/generation.py
      - stages/core/heads.py
      - stages/core/interrupts.py
      - stages/core/ir.py
      - stages/core/models.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/ranks.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/scores.py
      - stages/core/sharding.py
      - stages/core/tables.py
      - stages/core/targets.py
      - stages/core/textfiles.py
      - stages/core/vocabularies.py
      - stages/core/wwb.py
      - stages/core/wwb_package.py
      - stages/core/yamlfiles.py
    params:
      - evaluate
      - runtime
      - wwb
    outs:
      - out/initial_evaluation

  finetune:
    desc: Tune the student, and keep the best state
    cmd: python -m stages.finetune
    deps:
      - out/compressed
      - out/pins/model.json
      - out/pins/teacher.json
      - out/selection
      - out/teacher
      - out/tokens
      - stages/finetune.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/adapters.py
      - stages/core/allocator.py
      - stages/core/answers.py
      - stages/core/artifacts.py
      - stages/core/attention.py
      - stages/core/batches.py
      - stages/core/charts.py
      - stages/core/chats.py
      - stages/core/checkpoints.py
      - stages/core/compressed.py
      - stages/core/digests.py
      - stages/core/distillation.py
      - stages/core/encoding.py
      - stages/core/errors.py
      - stages/core/examples.py
      - stages/core/frozen.py
      - stages/core/generation.py
      - stages/core/grids.py
      - stages/core/heads.py
      - stages/core/history.py
      - stages/core/interrupts.py
      - stages/core/launching.py
      - stages/core/layouts.py
      - stages/core/learner.py
      - stages/core/lora.py
      - stages/core/losses.py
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
      - stages/core/selecting.py
      - stages/core/sharding.py
      - stages/core/snapshots.py
      - stages/core/student.py
      - stages/core/supervision.py
      - stages/core/tables.py
      - stages/core/targets.py
      - stages/core/tasks.py
      - stages/core/textfiles.py
      - stages/core/tracking.py
      - stages/core/trainer.py
      - stages/core/vocabularies.py
      - stages/core/wwb.py
      - stages/core/yamlfiles.py
    params:
      - compress.lora_rank
      - finetune
      - lr
      - runtime
      - seed
    outs:
      - out/tuned
    plots:
      - metrics/loss.csv:
          cache: false
          x: step
          y: loss
          title: Training loss
          y_label: Loss per token
      - metrics/validation.csv:
          cache: false
          x: step
          y: loss
          title: Validation loss
          y_label: Loss per token

  export_tuned:
    desc: Export the tuned model
    cmd: python -m stages.export_tuned
    deps:
      - out/compressed
      - out/pins/model.json
      - out/tokens
      - out/tuned
      - stages/export_tuned.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/adapters.py
      - stages/core/artifacts.py
      - stages/core/batches.py
      - stages/core/chats.py
      - stages/core/compressed.py
      - stages/core/digests.py
      - stages/core/encoding.py
      - stages/core/errors.py
      - stages/core/examples.py
      - stages/core/exporting.py
      - stages/core/frozen.py
      - stages/core/grids.py
      - stages/core/interrupts.py
      - stages/core/ir.py
      - stages/core/layouts.py
      - stages/core/learner.py
      - stages/core/masters.py
      - stages/core/models.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/quantizers.py
      - stages/core/ranks.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/sharding.py
      - stages/core/student.py
      - stages/core/textfiles.py
      - stages/core/yamlfiles.py
    outs:
      - out/float_model
      - out/tuned_model

  evaluate_tuned:
    desc: Score the tuned export
    cmd: python -m stages.evaluate_tuned
    deps:
      - out/pins/model.json
      - out/pins/wwb_encoder.json
      - out/references
      - out/teacher_test
      - out/tokens
      - out/tuned_model
      - stages/evaluate_tuned.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/answers.py
      - stages/core/artifacts.py
      - stages/core/attention.py
      - stages/core/batches.py
      - stages/core/chats.py
      - stages/core/digests.py
      - stages/core/encoding.py
      - stages/core/errors.py
      - stages/core/evaluation.py
      - stages/core/examples.py
      - stages/core/fidelity.py
      - stages/core/generation.py
      - stages/core/heads.py
      - stages/core/interrupts.py
      - stages/core/ir.py
      - stages/core/models.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/ranks.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/scores.py
      - stages/core/sharding.py
      - stages/core/tables.py
      - stages/core/targets.py
      - stages/core/textfiles.py
      - stages/core/vocabularies.py
      - stages/core/wwb.py
      - stages/core/wwb_package.py
      - stages/core/yamlfiles.py
    params:
      - evaluate
      - runtime
      - wwb
    outs:
      - out/evaluation

  layers:
    desc: Measure each layer's error
    cmd: python -m stages.layers
    deps:
      - out/compressed
      - out/pins/model.json
      - out/rotation
      - out/tokens
      - out/tuned
      - stages/layers.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/adapters.py
      - stages/core/artifacts.py
      - stages/core/batches.py
      - stages/core/compressed.py
      - stages/core/digests.py
      - stages/core/drift.py
      - stages/core/errors.py
      - stages/core/examples.py
      - stages/core/frozen.py
      - stages/core/grids.py
      - stages/core/hadamard.py
      - stages/core/interrupts.py
      - stages/core/layouts.py
      - stages/core/learner.py
      - stages/core/masters.py
      - stages/core/models.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/quantizers.py
      - stages/core/ranks.py
      - stages/core/rotations.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/sharding.py
      - stages/core/student.py
      - stages/core/textfiles.py
      - stages/core/wiring.py
      - stages/core/yamlfiles.py
    outs:
      - out/layers

  export_original:
    desc: Export the float model, to time it
    cmd: python -m stages.export_original
    deps:
      - out/pins/model.json
      - out/preflight
      - out/settings/speed.json
      - stages/export_original.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/artifacts.py
      - stages/core/batches.py
      - stages/core/chats.py
      - stages/core/digests.py
      - stages/core/encoding.py
      - stages/core/errors.py
      - stages/core/examples.py
      - stages/core/interrupts.py
      - stages/core/ir.py
      - stages/core/models.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/textfiles.py
      - stages/core/yamlfiles.py
    outs:
      - out/original_model

  speed:
    desc: Time the tuned export against the float one
    cmd: python -m stages.speed
    deps:
      - out/original_model
      - out/pins/model.json
      - out/settings/speed.json
      - out/tokens
      - out/tuned_model
      - stages/speed.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/artifacts.py
      - stages/core/digests.py
      - stages/core/errors.py
      - stages/core/examples.py
      - stages/core/interrupts.py
      - stages/core/ir.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/textfiles.py
      - stages/core/timing.py
      - stages/core/yamlfiles.py
    outs:
      - out/speed
    metrics:
      - metrics/speed.json:
          cache: false

  lm_eval:
    desc: Score the tuned export on tasks of lm-evaluation-harness, if there are any
    cmd: python -m stages.lm_eval
    deps:
      - out/pins/lm_eval.json
      - out/pins/model.json
      - out/settings/lm_eval.json
      - out/tuned_model
      - stages/lm_eval.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/artifacts.py
      - stages/core/chats.py
      - stages/core/digests.py
      - stages/core/encoding.py
      - stages/core/errors.py
      - stages/core/examples.py
      - stages/core/harness.py
      - stages/core/interrupts.py
      - stages/core/ir.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/textfiles.py
      - stages/core/yamlfiles.py
    params:
      - evaluate
    outs:
      - out/lm_eval
    metrics:
      - metrics/lm_eval.json:
          cache: false

  export:
    desc: Put the tuned export and its model card together
    cmd: python -m stages.export
    deps:
      - out/evaluation
      - out/initial_evaluation
      - out/lm_eval
      - out/pins/model.json
      - out/pins/teacher.json
      - out/tuned_model
      - stages/core/templates/base.md
      - stages/core/templates/card.md
      - stages/export.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/artifacts.py
      - stages/core/cards.py
      - stages/core/digests.py
      - stages/core/errors.py
      - stages/core/interrupts.py
      - stages/core/pages.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/scores.py
      - stages/core/textfiles.py
      - stages/core/yamlfiles.py
    params:
      - compress
      - data
      - finetune
      - lr
      - model
      - rotate
      - seed
      - teacher
    outs:
      - out/model

  evaluate:
    desc: Set all scores side by side, as metrics and as a report
    cmd: python -m stages.evaluate
    deps:
      - metrics/loss.csv
      - metrics/validation.csv
      - out/evaluation
      - out/initial_evaluation
      - out/layers
      - out/lm_eval
      - out/model
      - out/pins/model.json
      - out/pins/teacher.json
      - out/speed
      - stages/core/templates/base.html
      - stages/core/templates/report.html
      - stages/evaluate.py
      - stages/__init__.py
      - stages/core/__init__.py
      - stages/core/artifacts.py
      - stages/core/charts.py
      - stages/core/digests.py
      - stages/core/errors.py
      - stages/core/interrupts.py
      - stages/core/pages.py
      - stages/core/params.py
      - stages/core/paths.py
      - stages/core/pins.py
      - stages/core/report.py
      - stages/core/running.py
      - stages/core/schema.py
      - stages/core/scores.py
      - stages/core/textfiles.py
      - stages/core/tracking.py
      - stages/core/yamlfiles.py
    outs:
      - out/report.html
    metrics:
      - metrics/eval.json:
          cache: false
