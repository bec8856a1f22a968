# Six steps: tokenize, cache the teacher, record the references, compress, fine-tune, and export and
# evaluate. A stage with `foreach` runs once for each entry of `export.formats`.
# A stage's key, which `resolve` writes, stands for its code, its parameters and its libraries.
# docs/pipeline.md says what reruns when.
stages:
  # 0. Check the parameters and the model.
  resolve:
    desc: Check every parameter, pin the models and data, and write each stage's key
    cmd: python -m stages.resolve
    always_changed: true
    params: [params.yaml: null]
    outs: [out/keys, out/pins]

  merge:
    desc: Make a float checkpoint of an adapter, or of a model in FP8 or MXFP4
    cmd: python -m stages.merge
    deps: [out/keys/merge.json, out/pins/model.json, out/pins/teacher.json]
    outs: [out/merged]

  preflight:
    desc: Download the models, and refuse one that would fail later
    cmd: python -m stages.preflight
    deps: [out/keys/preflight.json, out/pins/data.json, out/pins/lm_eval.json, out/pins/model.json,
           out/pins/notices.json, out/pins/selection_encoder.json, out/pins/teacher.json, out/pins/wwb_encoder.json,
           out/merged]
    outs: [out/notices, out/preflight]

  prepare:
    foreach: ${export.formats}
    do:
      desc: Count the format's bytes, and trace the float model if the format is a graph
      cmd: python -m stages.prepare ${item}
      deps: ['out/keys/prepare@${item}.json', out/pins/model.json, out/preflight]
      outs: ['out/prepared/${item}']

  # 1. Tokenize.
  tokenize:
    desc: Split the data into train, validation and test sequences, or have the model write them
    cmd: python -m stages.tokenize
    deps: [out/keys/tokenize.json, out/pins/data.json, out/pins/model.json, out/pins/teacher.json, out/pins/test.json,
           out/pins/wwb_prompts.json, out/preflight]
    outs: [out/corpus, out/tokens]

  calibration:
    desc: Put the user's data and the built-in mix together, for the rounding
    cmd: python -m stages.calibration
    deps: [out/keys/calibration.json, out/pins/model.json, out/preflight, out/tokens, stages/core/texts]
    outs: [out/calibration]

  # 2. Cache the teacher.
  teacher:
    desc: Cache the teacher's last hidden states and its head
    cmd: python -m stages.teacher
    deps: [out/keys/teacher.json, out/pins/teacher.json, out/tokens]
    outs: [out/teacher, out/teacher_test]

  # 3. Record the references.
  references:
    desc: Record what the original model predicts and answers
    cmd: python -m stages.references
    deps: [out/keys/references.json, out/pins/model.json, out/pins/selection_prompts.json, out/pins/wwb_encoder.json,
           out/pins/wwb_prompts.json, out/preflight, out/tokens, stages/core/texts]
    outs: [out/kinds, out/original_evaluation, out/references, out/selection]

  # 4. Compress. What a run learns in float, and any rotation, come before the rounding.
  tune_float:
    desc: Tune the float model, if it has something new to learn
    cmd: python -m stages.tune_float
    deps: [out/keys/tune_float.json, out/pins/model.json, out/pins/selection_encoder.json, out/preflight, out/selection,
           out/teacher, out/tokens]
    outs: [out/adapter]

  rotate:
    desc: Draw or learn the rotations that precede the rounding
    cmd: python -m stages.rotate
    deps: [out/keys/rotate.json, out/pins/model.json, out/teacher, out/tokens]
    outs: [out/rotation]

  export_float:
    desc: Score the tuned float model if there is one, and write it unless an adapter holds it
    cmd: python -m stages.export_float
    deps: [out/keys/export_float.json, out/pins/model.json, out/pins/wwb_encoder.json, out/adapter, out/kinds,
           out/original_evaluation, out/preflight, out/rotation, out/teacher_test, out/tokens]
    outs: [out/float_evaluation, out/float_export]

  sensitivity:
    desc: Measure how much each weight matters, once for all formats and sizes
    cmd: python -m stages.sensitivity
    deps: [out/keys/sensitivity.json, out/pins/model.json, out/adapter, out/calibration, out/rotation]
    outs: [out/sensitivity]

  compress:
    foreach: ${export.formats}
    do:
      desc: Choose each weight's grid, and round the weights one block at a time
      cmd: python -m stages.compress ${item}
      deps: ['out/keys/compress@${item}.json', out/pins/model.json, out/adapter, out/calibration,
             'out/prepared/${item}/sizes.json', out/rotation, out/sensitivity]
      outs: ['out/compressed/${item}']

  score_initial:
    foreach: ${export.formats}
    do:
      desc: Write and score the untuned rounding, and score plain rounding
      cmd: python -m stages.score_initial ${item}
      deps: ['out/keys/score_initial@${item}.json', out/pins/model.json, out/pins/wwb_encoder.json, out/adapter,
             'out/compressed/${item}', out/float_evaluation, out/kinds, out/original_evaluation, out/preflight,
             'out/prepared/${item}', out/references, out/rotation, out/teacher_test, out/tokens]
      outs: ['out/initial_exports/${item}', 'out/initial_scores/${item}']

  # 5. Fine-tune.
  finetune:
    foreach: ${export.formats}
    do:
      desc: Tune the rounded model, and keep the best state
      cmd: python -m stages.finetune ${item}
      deps: ['out/keys/finetune@${item}.json', out/pins/model.json, out/pins/selection_encoder.json, out/adapter,
             out/calibration, 'out/compressed/${item}', out/preflight, out/rotation, out/selection, out/teacher,
             out/tokens]
      outs: ['out/tuned/${item}']

  # 6. Export and evaluate.
  export:
    foreach: ${export.formats}
    do:
      desc: Write the tuned model, unless tuning has changed nothing
      cmd: python -m stages.export ${item}
      deps: ['out/keys/export@${item}.json', out/pins/model.json, 'out/compressed/${item}',
             'out/initial_exports/${item}', out/preflight, 'out/prepared/${item}', out/tokens, 'out/tuned/${item}']
      outs: ['out/exports/${item}']

  score:
    foreach: ${export.formats}
    do:
      desc: Score and time the export
      cmd: python -m stages.score ${item}
      deps: ['out/keys/score@${item}.json', out/pins/model.json, out/pins/wwb_encoder.json, out/adapter,
             'out/exports/${item}', out/float_evaluation, 'out/initial_scores/${item}', out/kinds,
             out/original_evaluation, out/preflight, 'out/prepared/${item}', out/references, out/rotation,
             out/teacher_test, out/tokens]
      outs: ['out/scores/${item}']

  lm_eval:
    foreach: ${export.formats}
    do:
      desc: Score the export on tasks of lm-evaluation-harness, if there are any
      cmd: python -m stages.lm_eval ${item}
      deps: ['out/keys/lm_eval@${item}.json', out/pins/lm_eval.json, out/pins/model.json, 'out/exports/${item}',
             out/preflight, 'out/prepared/${item}']
      outs: ['out/lm_eval/${item}']

  evaluate:
    desc: Give the verdict, and put each export with its card where users take it from
    cmd: python -m stages.evaluate
    deps: [out/keys/evaluate.json, out/keys/provenance.json, out/pins/model.json, out/pins/scorer.json,
           out/pins/teacher.json, out/adapter, out/calibration, out/exports, out/float_evaluation, out/float_export,
           out/lm_eval, out/notices, out/original_evaluation, out/preflight, out/scores, out/tokens, out/tuned,
           stages/core/templates]
    outs: [out/model, out/gguf, out/gguf_codes, out/compressed_tensors, out/nvfp4, out/nvfp4a16, out/fp8,
           out/float_model, out/replies.csv, out/report.html]
    metrics:
      - metrics/eval.json: {cache: false}
      - metrics/verdict.json: {cache: false}
      - metrics/speed.json: {cache: false}
      - metrics/lm_eval.json: {cache: false}
    plots:
      - metrics/loss.csv: {cache: false, x: step, y: loss, title: Training loss, y_label: Loss per token}
      - metrics/validation.csv: {cache: false, x: step, y: loss, title: Validation loss, y_label: Loss per token}
