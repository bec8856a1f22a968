# A stage's key, which `resolve` writes, stands for its code, its parameters and its libraries.
# docs/pipeline.md says what reruns when.
stages:
  resolve:
    desc: Check every parameter, pin the model and data, and write each stage's key
    cmd: python -m stages.embed.resolve
    always_changed: true
    params: [params.yaml: null]
    outs: [out/keys, out/pins]

  cases:
    desc: Read all that the model is scored on
    cmd: python -m stages.embed.cases
    deps: [out/keys/cases.json, out/pins/cases.places.json, out/pins/model.json]
    outs: [out/cases, out/interim_cases]

  tokenize:
    desc: Download and check the model, and turn the triplets into tokens
    cmd: python -m stages.embed.tokenize
    deps: [out/keys/tokenize.json, out/pins/data.json, out/pins/model.json, out/pins/notices.json,
           out/cases]
    outs: [out/notices, out/prompter, out/tokens]

  evaluate_initial:
    desc: Score the untuned base
    cmd: python -m stages.embed.evaluate_initial
    deps: [out/keys/evaluate_initial.json, out/pins/model.json, out/cases, out/prompter]
    outs: [out/initial_evaluation]

  finetune:
    desc: Tune the adapter, and keep the best
    cmd: python -m stages.embed.finetune
    deps: [out/keys/finetune.json, out/pins/model.json, out/interim_cases, out/prompter, out/tokens]
    outs: [out/adapter]

  evaluate_adapter:
    desc: Score the base with its adapter
    cmd: python -m stages.embed.evaluate_adapter
    deps: [out/keys/evaluate_adapter.json, out/pins/model.json, out/adapter, out/cases,
           out/prompter]
    outs: [out/adapter_evaluation]

  export_tuned:
    desc: Merge the adapter, and export the model
    cmd: python -m stages.embed.export_tuned
    deps: [out/keys/export_tuned.json, out/pins/model.json, out/adapter, out/prompter]
    outs: [out/tuned_model]

  evaluate_tuned:
    desc: Score the export
    cmd: python -m stages.embed.evaluate_tuned
    deps: [out/keys/evaluate_tuned.json, out/pins/model.json, out/cases, out/tuned_model]
    outs: [out/evaluation]

  export:
    desc: Put the export and its model card together
    cmd: python -m stages.embed.export
    deps: [out/keys/export.json, out/pins/model.json, out/notices, out/adapter_evaluation,
           out/evaluation, out/initial_evaluation, out/tuned_model, stages/core/templates]
    outs: [out/model]

  evaluate:
    desc: Give the verdict and all scores, as metrics and as a report
    cmd: python -m stages.embed.evaluate
    deps: [out/keys/evaluate.json, out/keys/provenance.json, out/pins/model.json, out/adapter,
           out/adapter_evaluation, out/cases, out/evaluation, out/initial_evaluation,
           out/model, stages/core/templates]
    outs: [out/report.html]
    metrics: [metrics/eval.json: {cache: false}, metrics/verdict.json: {cache: false}]
    plots:
      - metrics/loss.csv:
          {cache: false, x: step, y: loss, title: Training loss, y_label: Loss per triplet}
      - metrics/validation.csv:
          {cache: false, x: step, y: loss, title: Validation loss, y_label: Loss per triplet}
