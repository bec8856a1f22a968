"""The table of released modules, and where their names live now. All are within `stages.core`."""

PACKAGE = "stages.core."

# Each released module: the module that has its names, and the exceptions to that. An exception is
# `module`, `module:new_name` or `:new_name`. A function that has been replaced, or that takes other
# arguments now, points to an adapter in this package.
MODULES: dict[str, tuple[str, dict[str, str]]] = {
    "adapters": ("train.trainable.quantized_lora", {"Adapters": ":QuantizedLora"}),
    "allocator": ("model.devices", {}),
    "answers": ("scoring.answers", {}),
    "artifacts": ("base.artifacts", {}),
    "attention": ("model.attention", {"grouped_decoding": "compat.torch_adapters"}),
    "batches": ("data.batches", {"dealt": ":for_rank", "send": ":to_device"}),
    "blocks": (
        "model.blocks",
        {
            "take_apart": ":capture",
            "watching": ":forward_hooks",
            "hidden_part": ":hidden_states_of",
        },
    ),
    "cards": ("reporting.model_card", {"recipe": "compat.adapters"}),
    "cayley": ("rotation.cayley", {}),
    "charts": ("reporting.charts", {"curve": "base.curve_files:read"}),
    "chats": ("data.chat_template", {"UnusableError": "data.rendering"}),
    "checkpoints": ("train.checkpoints", {"claimed": ":claim"}),
    "compressed": (
        "quant.fq_state",
        {"read": "compat.nncf_adapters", "apply_weights": "model.loading"},
    ),
    "compression": ("quant.compression", {"compress": "compat.nncf_adapters"}),
    "digests": ("base.digests", {}),
    "disk": ("runner.checks", {}),
    "distillation": ("train.objectives", {"summed_kl": "compat.torch_adapters"}),
    "drift": ("scoring.layer_error", {}),
    "embedding.bases": ("embedding.base_models", {}),
    "embedding.contrast": ("embedding.infonce", {"Contrast": ":InfoNCE"}),
    "embedding.converting": ("embedding.openvino_export", {}),
    "embedding.judging": ("embedding.evaluation", {"places": ":target_ranks"}),
    "embedding.paths": ("base.paths", {}),
    "embedding.prompting": ("embedding.prompt_tokens", {}),
    "embedding.schema": ("embedding.settings", {}),
    "embedding.searches": ("embedding.retrieval", {}),
    "encoding": (
        "data.tokenization",
        {"opening": ":bos_prefix", "parting": "scoring.text_diff:first_differing_spans"},
    ),
    "errors": (
        "base.errors",
        {"SECRET": "runner.failures", "run": "runner.failures", "first_fault": "runner.failures"},
    ),
    "evaluation": ("scoring.evaluation", {}),
    "examples": ("data.examples", {}),
    "exporting": (
        "export.verification",
        {"export": "compat.nncf_adapters", "save_float": "export.huggingface"},
    ),
    "extras": ("runner.checks", {"require": ":require_extra"}),
    "fidelity": ("scoring.fidelity", {}),
    "frozen": ("train.trainable.scales", {"FrozenCodes": "compat.nncf_adapters"}),
    "generation": ("model.generation", {}),
    "gptq": (
        "quant.gptq.sequential",
        {"quantize": "compat.torch_adapters", "round_layer": "compat.torch_adapters"},
    ),
    "grids": ("quant.grids", {}),
    "hadamard": ("rotation.hadamard", {}),
    "harness": ("scoring.lm_eval_harness", {}),
    "heads": ("model.heads", {"of_model": ":verified"}),
    "history": ("train.history", {}),
    "interrupts": ("base.signals", {"watched": ":handled"}),
    "ir": (
        "export.openvino_ir",
        {
            "require_exportable": "export.families",
            "four_bit_elements": "export.openvino_graph",
            "size_bytes": "export.openvino_graph",
            "EXACT": "export.openvino_runtime",
            "load": "export.openvino_runtime",
            "logits": "export.openvino_runtime",
            "processor": "export.openvino_runtime",
            "timed": "export.openvino_runtime",
        },
    ),
    "jsonfiles": ("files.json_rows", {}),
    "launching": ("runner.torchrun", {}),
    "layouts": ("quant.layouts", {"SMALLEST_FALLBACK_GROUP": "quant.planning"}),
    "learner": ("train.learner", {"Tuned": ":Parametrization"}),
    "lora": ("train.trainable.peft_lora", {}),
    "losses": ("train.chunked_loss", {}),
    "masters": (
        "train.trainable.full_weights",
        {"Masters": ":FullWeights", "master": ":master_weight"},
    ),
    "models": (
        "model.loading",
        {
            "Placement": "model.devices",
            "CPU": "model.devices",
            "placement": "model.devices",
            "tensor_cores": "model.devices",
            "hidden_states": "model.forward",
            "relative_error": "model.forward",
            "narrowest": "model.devices:lossless_half",
        },
    ),
    "moments": ("quant.gptq.hessian", {}),
    "optimizing": ("train.optimizers", {}),
    "pages": ("reporting.pages", {}),
    "params": ("runner.params", {}),
    "paths": ("base.paths", {"parameters": "compat.adapters"}),
    "pinning": ("runner.pinning", {}),
    "pins": ("base.pins", {}),
    "processes": ("distributed.world_size", {}),
    "quantizers": ("quant.fq_lora", {"fit": "compat.nncf_adapters"}),
    "ranks": ("distributed.ranks", {}),
    "readers": ("data.prompt_files", {"prompts": ":read"}),
    "report": ("reporting.language_model", {}),
    "resuming": ("train.session", {}),
    "rotating": ("rotation.spinquant", {}),
    "rotations": ("rotation.fusion", {"merge": ":fuse", "check": "compat.torch_adapters"}),
    "rounding": (
        "quant.gptq.ldlq",
        {
            "Feedback": "compat.torch_adapters",
            "feedback": "compat.torch_adapters",
            "cholesky": "quant.gptq.hessian",
        },
    ),
    "rows": ("data.corpus", {}),
    "running": ("runner.stage", {}),
    "schema": (
        "base.settings",
        {
            "Format": "data.settings",
            "Columns": "data.settings",
            "Source": "data.settings",
            "Data": "data.settings",
            "Teacher": "teacher.settings",
            "Bits": "rotation.settings",
            "Rotate": "rotation.settings",
            "Compress": "quant.settings",
            "AutoShare": "train.settings",
            "Finetune": "train.settings",
            "Wandb": "train.settings",
            "WWB_ENCODER": "scoring.settings",
            "Selection": "scoring.settings",
            "Wwb": "scoring.settings",
            "Speed": "scoring.settings",
            "LmEval": "scoring.settings",
            "Evaluate": "export.settings",
            "Params": "runner.settings",
        },
    ),
    "scores": (
        "scoring.intervals",
        {
            "DETAILS": "base.paths",
            "gather": "reporting.summary",
            "table": "reporting.summary",
            "half_interval": ":half_width",
            "paired": ":paired_change",
            "judged": ":verdict",
        },
    ),
    "selecting": ("scoring.selection", {}),
    "sensitivity": ("quant.gptq.fisher", {"take": "compat.torch_adapters"}),
    "shapes": (
        "data.row_formats",
        {
            "fields": "files.records",
            "fitting": ":matching_formats",
            "choices": ":allowed_formats",
        },
    ),
    "sharding": ("distributed.fsdp", {"blocks": "compat.torch_adapters:checkpointable_blocks"}),
    "simulation": (
        "rotation.low_bit_forward",
        {
            "FLOAT_BITS": "quant.fake_quant",
            "rounded": "quant.fake_quant:fake_quantize",
            "rounded_weight": "quant.fake_quant:fake_quantize_weight",
        },
    ),
    "snapshots": ("train.snapshots", {"flush": "base.artifacts"}),
    "sources": (
        "data.sources",
        {"STRUCTURED": "files.records", "records": "files.records:read", "files": "data.folders"},
    ),
    "splitting": ("data.splits", {"Pile": ":SourceSplit", "deal": ":assign"}),
    "student": ("train.student", {"Student": "compat.nncf_adapters", "packed": "quant.fq_state"}),
    "supervision": ("train.objectives", {"Supervision": ":CrossEntropy"}),
    "tables": ("files.csv_rows", {}),
    "targets": ("teacher.cache", {"Targets": ":HiddenStates"}),
    "tasks": (
        "train.objectives",
        {"Task": ":TokenObjective", "Objective": ":BatchLoss", "of": ":build"},
    ),
    "teaching": ("teacher.inference", {"cache": ":run"}),
    "textfiles": ("files.plain_text", {}),
    "timing": ("scoring.throughput", {}),
    "tracking": ("train.wandb_logging", {}),
    "trainer": ("train.loop", {}),
    "twins": ("quant.gptq.block_runner", {"Twin": ":BlockRunner", "Group": ":LayerGroup"}),
    "units": ("data.passages", {"of": ":deduplicate"}),
    "vocabularies": ("model.vocabulary", {"fitted": ":resize_logits"}),
    "wiring": ("rotation.residual_roles", {"Wiring": ":ResidualRoles", "of": ":find"}),
    "wwb": ("scoring.wwb", {}),
    "wwb_package": ("scoring.wwb_package", {}),
    "yamlfiles": ("files.yaml_nodes", {"load": "files.params_yaml", "parse": "files.params_yaml"}),
}

# Each class with renamed methods, and their released and present names.
METHODS = {
    "distributed.ranks:Ranks": {
        "add_up": "all_reduce_many",
        "collect": "gather_to_leader",
        "described": "as_dtensors",
        "leaders": "broadcast",
        "total": "all_reduce",
        "wait": "barrier",
    },
}


def locate(module: str, name: str) -> tuple[str, str]:
    """Returns the module and the name that a released `module.name` has today."""
    home, exceptions = MODULES[module.removeprefix(PACKAGE)]
    other, _, renamed = exceptions.get(name, "").partition(":")
    return PACKAGE + (other or home), renamed or name


def is_released(module: str) -> bool:
    """Whether `module` is the full name of one in the table."""
    return module.startswith(PACKAGE) and module.removeprefix(PACKAGE) in MODULES


def homes(module: str) -> set[str]:
    """Returns the modules that have a released module's names now. Any other module has none."""
    if not is_released(module):
        return set()
    return {locate(module, name)[0] for name in ["", *MODULES[module.removeprefix(PACKAGE)][1]]}
