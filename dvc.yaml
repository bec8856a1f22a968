# A stage's key, which `resolve` writes, stands for its code, its parameters and its libraries.
# docs/pipeline.md says what reruns when.
stages:
  resolve:
    desc: Check every parameter, pin the models and data, and write each stage's key
    cmd: python -m stages.resolve
    always_changed: true
    params: [params.yaml: null]
    outs: [out/keys, out/pins]

  merge:
    desc: Merge the adapter into its base model, if `model` is one
    cmd: python -m stages.merge
    deps: [out/keys/merge.json, out/pins/model.json]
    outs: [out/merged: {push: false}]

  preflight:
    desc: Download the models, and refuse one that would fail later
    cmd: python -m stages.preflight
    deps: [out/keys/preflight.json, out/pins/data.json, out/pins/lm_eval.json, out/pins/model.json,
           out/pins/selection_encoder.json, out/pins/teacher.json, out/pins/wwb_encoder.json, out/merged]
    outs: [out/preflight]

  corpus:
    desc: Deal the sources into train, validation and test rows, or have the model write them
    cmd: python -m stages.corpus
    deps: [out/keys/corpus.json, out/pins/data.json, out/pins/model.json, out/pins/test.json, out/pins/wwb_prompts.json,
           out/preflight]
    outs: [out/corpus]

  tokenize:
    desc: Turn the rows into token sequences
    cmd: python -m stages.tokenize
    deps: [out/keys/tokenize.json, out/pins/model.json, out/pins/teacher.json, out/corpus, out/preflight]
    outs: [out/tokens]

  calibration:
    desc: Put the user's data and the built-in mix together, for the rounding
    cmd: python -m stages.calibration
    deps: [out/keys/calibration.json, out/pins/model.json, out/preflight, out/tokens, stages/core/texts]
    outs: [out/calibration]

  references:
    desc: Record the float model's answers to the evaluation prompts
    cmd: python -m stages.references
    deps: [out/keys/references.json, out/pins/model.json, out/pins/wwb_prompts.json, out/preflight]
    outs: [out/references]

  selection:
    desc: Record its answers to the selection prompts, if they are needed
    cmd: python -m stages.selection
    deps: [out/keys/selection.json, out/pins/model.json, out/pins/selection_encoder.json,
           out/pins/selection_prompts.json, out/preflight]
    outs: [out/selection]

  export_original:
    desc: Trace the float model, once for all exports
    cmd: python -m stages.export_original
    deps: [out/keys/export_original.json, out/pins/model.json, out/preflight]
    outs: [out/original_model]

  evaluate_original:
    desc: Run the float model on the test data, once for all evaluations
    cmd: python -m stages.evaluate_original
    deps: [out/keys/evaluate_original.json, out/pins/model.json, out/pins/wwb_encoder.json, out/preflight,
           out/teacher_test, out/tokens, stages/core/texts]
    outs: [out/kinds, out/original_evaluation]

  teacher:
    desc: Cache the teacher's last hidden states and its head
    cmd: python -m stages.teacher
    deps: [out/keys/teacher.json, out/pins/model.json, out/pins/teacher.json, out/tokens]
    outs: [out/teacher: {push: false}, out/teacher_test]  # Hidden states are cheaper to recompute.

  rotate:
    desc: Draw or learn the rotations that precede quantization
    cmd: python -m stages.rotate
    deps: [out/keys/rotate.json, out/pins/model.json, out/teacher, out/tokens]
    outs: [out/rotation]

  tune_float:
    desc: Tune the float model, if it has something new to learn
    cmd: python -m stages.tune_float
    deps: [out/keys/tune_float.json, out/pins/model.json, out/preflight, out/selection, out/teacher, out/tokens]
    outs: [out/adapter]

  evaluate_float:
    desc: Score the tuned float model, if there is one
    cmd: python -m stages.evaluate_float
    deps: [out/keys/evaluate_float.json, out/pins/model.json, out/pins/wwb_encoder.json, out/adapter, out/kinds,
           out/original_evaluation, out/preflight, out/teacher_test, out/tokens]
    outs: [out/float_evaluation]

  sensitivity:
    desc: Measure how much each weight matters, once for all sizes and schemes
    cmd: python -m stages.sensitivity
    deps: [out/keys/sensitivity.json, out/pins/model.json, out/adapter, out/calibration, out/rotation]
    outs: [out/sensitivity: {push: false}]

  export_gguf:
    desc: Round, write and judge a file for each of gguf.types, if export.formats asks for it
    cmd: python -m stages.export_gguf
    deps: [out/keys/export_gguf.json, out/pins/model.json, out/pins/notices.json, out/pins/wwb_encoder.json,
           out/adapter, out/calibration, out/float_evaluation, out/kinds, out/original_evaluation, out/preflight,
           out/rotation, out/sensitivity, out/teacher_test, out/tokens, stages/core/templates]
    outs: [out/gguf]
    metrics: [metrics/gguf.json: {cache: false}]

  sizes:
    desc: Count an export's other bytes, if there is a size budget
    cmd: python -m stages.sizes
    deps: [out/keys/sizes.json, out/pins/model.json, out/preflight]
    outs: [out/sizes]

  plan:
    desc: Choose each weight's scheme, within the size budget if there is one
    cmd: python -m stages.plan
    deps: [out/keys/plan.json, out/sensitivity, out/sizes]
    outs: [out/plan]

  compress:
    desc: Quantize the weights, one block at a time
    cmd: python -m stages.compress
    deps: [out/keys/compress.json, out/pins/model.json, out/adapter, out/calibration, out/plan, out/rotation,
           out/sensitivity]
    outs: [out/compressed]

  baseline:
    desc: Score plain rounding at the same size, once for a whole sweep
    cmd: python -m stages.baseline
    deps: [out/keys/baseline.json, out/pins/model.json, out/adapter, out/float_evaluation, out/kinds,
           out/original_evaluation, out/original_model, out/plan/schemes.json, out/teacher_test, out/tokens]
    outs: [out/baseline]

  export_initial:
    desc: Export the rounded model
    cmd: python -m stages.export_initial
    deps: [out/keys/export_initial.json, out/pins/model.json, out/compressed, out/original_model, out/preflight,
           out/tokens]
    outs: [out/initial_model]

  evaluate_initial:
    desc: Score that export
    cmd: python -m stages.evaluate_initial
    deps: [out/keys/evaluate_initial.json, out/pins/model.json, out/pins/wwb_encoder.json, out/float_evaluation,
           out/initial_model, out/kinds, out/original_evaluation, out/preflight, out/references, out/teacher_test,
           out/tokens]
    outs: [out/initial_evaluation]

  finetune:
    desc: Tune the rounded model, and keep the best state
    cmd: python -m stages.finetune
    deps: [out/keys/finetune.json, out/pins/model.json, out/adapter, out/calibration, out/compressed, out/preflight,
           out/rotation, out/selection, out/teacher, out/tokens]
    outs: [out/tuned]
    plots:
      - metrics/loss.csv: {cache: false, x: step, y: loss, title: Training loss, y_label: Loss per token}
      - metrics/validation.csv: {cache: false, x: step, y: loss, title: Validation loss, y_label: Loss per token}

  export_tuned:
    desc: Export the tuned model
    cmd: python -m stages.export_tuned
    deps: [out/keys/export_tuned.json, out/pins/model.json, out/pins/notices.json, out/adapter, out/compressed,
           out/initial_model, out/original_model, out/preflight, out/tokens, out/tuned, stages/core/templates]
    outs: [out/float_model, out/tuned_model]

  export_gguf_codes:
    desc: Write the same codes for llama.cpp, if export.formats asks for it
    cmd: python -m stages.export_gguf_codes
    deps: [out/keys/export_gguf_codes.json, out/pins/model.json, out/pins/notices.json, out/compressed, out/preflight,
           out/tuned, stages/core/templates]
    outs: [out/gguf_codes]

  export_compressed_tensors:
    desc: Write the same codes for Transformers and vLLM, if export.formats asks for it
    cmd: python -m stages.export_compressed_tensors
    deps: [out/keys/export_compressed_tensors.json, out/pins/model.json, out/pins/notices.json, out/compressed,
           out/preflight, out/tuned, stages/core/templates]
    outs: [out/compressed_tensors]

  evaluate_tuned:
    desc: Score the tuned export
    cmd: python -m stages.evaluate_tuned
    deps: [out/keys/evaluate_tuned.json, out/pins/model.json, out/pins/wwb_encoder.json, out/float_evaluation,
           out/initial_evaluation, out/initial_model, out/kinds, out/original_evaluation, out/preflight, out/references,
           out/teacher_test, out/tokens, out/tuned_model]
    outs: [out/evaluation]

  layers:
    desc: Measure each layer's error
    cmd: python -m stages.layers
    deps: [out/keys/layers.json, out/pins/model.json, out/compressed, out/rotation, out/tokens, out/tuned]
    outs: [out/layers]

  speed:
    desc: Time the tuned export against the float one
    cmd: python -m stages.speed
    deps: [out/keys/speed.json, out/pins/model.json, out/original_model, out/tokens, out/tuned_model]
    outs: [out/speed]
    metrics: [metrics/speed.json: {cache: false}]

  lm_eval:
    desc: Score the tuned export on tasks of lm-evaluation-harness, if there are any
    cmd: python -m stages.lm_eval
    deps: [out/keys/lm_eval.json, out/pins/lm_eval.json, out/pins/model.json, out/preflight, out/tuned_model]
    outs: [out/lm_eval]
    metrics: [metrics/lm_eval.json: {cache: false}]

  export:
    desc: Put the tuned export and its model card together
    cmd: python -m stages.export
    deps: [out/keys/export.json, out/pins/model.json, out/pins/notices.json, out/pins/teacher.json, out/adapter,
           out/baseline, out/calibration, out/evaluation, out/initial_evaluation, out/lm_eval, out/preflight, out/tuned,
           out/tuned_model, metrics/loss.csv, metrics/validation.csv, stages/core/templates]
    outs: [out/model]

  evaluate:
    desc: Give the verdict and all scores, as metrics and as a report
    cmd: python -m stages.evaluate
    deps: [out/keys/evaluate.json, out/pins/model.json, out/pins/teacher.json, out/adapter, out/baseline,
           out/calibration, out/evaluation, out/float_evaluation, out/initial_evaluation, out/layers, out/lm_eval,
           out/model, out/original_evaluation, out/plan, out/speed, out/tokens, out/tuned, metrics/gguf.json,
           metrics/loss.csv, metrics/validation.csv, stages/core/templates]
    outs: [out/report.html]
    metrics: [metrics/eval.json: {cache: false}]
