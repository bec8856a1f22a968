"""All parameters of the language-model pipeline."""

import os
from typing import Self

from pydantic import NonNegativeFloat, model_validator

from stages.core.data.settings import Chat, Data, Need
from stages.core.evaluation.gate_settings import Gates
from stages.core.evaluation.settings import LmEval, Selection, Speed, Task, Wwb
from stages.core.formats.settings import Evaluate, Export
from stages.core.pipeline import run_kind
from stages.core.pipeline.run_kind import Run
from stages.core.pipeline.sections import Name, Runtime, Section, Seed
from stages.core.quant.rotation.settings import Rotate
from stages.core.quant.settings import Compress
from stages.core.train.settings import Finetune, Teacher, Wandb

_REFINING_SEQUENCES = 4 * Finetune().batch_size  # fixed, so that a new batch size keeps the corpus
_TASK_GATES = "min_task_score", "min_exact_match"


class Params(Section):
    model: Name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """hub id or folder of a float causal language model"""
    lr: NonNegativeFloat = 4e-4
    """peak learning rate of adapters or weights; with frozen codes, of the norms and biases"""
    seed: Seed = 0
    """for the training data, the adapters' start and the order of batches"""
    runtime: Runtime = Runtime()
    data: Data = Data()
    chat: Chat = Chat()
    teacher: Teacher = Teacher()
    rotate: Rotate = Rotate()
    """all but the method are for learned alone"""
    compress: Compress = Compress()
    finetune: Finetune = Finetune()
    selection: Selection = Selection()
    """used only with finetune.select_by: similarity"""
    wwb: Wwb = Wwb()
    task: Task = Task()
    """how the replies are scored after sft on conversations (docs/evaluation.md)"""
    export: Export = Export()
    evaluate: Evaluate = Evaluate()
    gates: Gates = Gates()
    """the verdict; auto suits the objective (docs/evaluation.md), and null switches one off"""
    speed: Speed = Speed()
    """tokens per second and time to first token, in metrics/speed.json"""
    lm_eval: LmEval = LmEval()
    """lm-evaluation-harness on the export, in metrics/lm_eval.json; needs the lm-eval extra"""
    wandb: Wandb = Wandb()
    """Weights & Biases; needs the wandb extra"""

    @property
    def run(self) -> Run:
        """What kind of run this is."""
        names = {os.path.normpath(name) for name in (self.model, self.teacher.model or self.model)}
        return run_kind.decide(self.finetune, self.compress, other_teacher=len(names) > 1)

    @property
    def keeps_whole_mix(self) -> bool:
        """Whether the user's data comes on top of the written mix, and displaces none of it.

        A tuned model's rounding is gated as a copy on every kind of text, and needs as much.
        """
        is_auto = self.data.mix == self.compress.calibration_samples == "auto"
        return is_auto and self.run.tunes_in_float

    @property
    def has_answers(self) -> bool:
        """Whether the models answer the WWB prompts."""
        return bool(self.wwb.samples)

    @property
    def keeps_documents(self) -> bool:
        """Whether text files are read as whole documents, whose ends the model learns."""
        reads_rows = any(entry.source != "self" for entry in self.data.sources())
        return reads_rows and not self.run.needs_teacher

    @property
    def training_need(self) -> Need:
        """What `data.samples` asks of the sources."""
        if self.data.samples != "auto":
            return Need(self.data.samples)
        if not self.run.needs_teacher:
            return Need()
        # Bringing a model closer to itself after GPTQ takes few steps.
        after_gptq = self.compress.init == "gptq" and not self.run.stays_float
        refines = after_gptq and not self.run.learns and self.rotate.method != "learned"
        tuning = Need(_REFINING_SEQUENCES) if refines else Need(calibrations=1)
        if self.data.is_shipped_self and self.data.mix == "auto":  # The mix alone calibrates.
            return tuning
        return Need(tuning.sequences, tuning.calibrations + 1, self.compress.calibration_samples)

    @model_validator(mode="after")
    def _gates_have_their_scores(self) -> Self:
        faults = [
            f"gates.{gate} is set, but {reason}, or set the gate to auto"
            for gate, reason in self._unmeasured().items()
            if self.gates.is_number(gate)
        ]
        if faults:
            raise ValueError("; ".join(faults))
        return self

    def _unmeasured(self) -> dict[str, str]:
        """Returns the gates whose scores this run will not measure, each with cause and fix."""
        reasons: dict[str, str] = {}
        if not self.wwb.samples:
            no_answers = "wwb.samples is 0, so there are no answers to hold against it: raise that"
            reasons |= dict.fromkeys(("min_similarity", "max_runaway"), no_answers)
        if not any("runtime" in entry.parts for entry in self.export.entries()):
            reasons["max_runtime_kl"] = (
                "no listed format is run in its runtime here: put openvino in export.formats"
            )
        if self.run.needs_teacher:
            why = f"{self.finetune.objective} scores no replies: set finetune.objective to sft"
            reasons |= dict.fromkeys(_TASK_GATES, why)
        elif not self.keeps_documents and not self.data.test:
            why = "data.source is self, which has no expected replies: name conversations there"
            reasons |= dict.fromkeys(_TASK_GATES, why)
        if not self.run.tunes_in_float:
            reasons["min_gain_kept"] = (
                "this run does not tune the model in float before it rounds it: set "
                "finetune.absorb to reround, with finetune.epochs above 0 and "
                "finetune.frozen_share below 1"
            )
        return reasons

    @model_validator(mode="after")
    def _every_format_can_learn(self) -> Self:
        for entry in self.export.entries() if self.run.learns_through_quantizers else ():
            if not entry.follows_compress:
                other = "gguf-codes" if entry.package == "gguf" else entry.package
                raise ValueError(
                    f"{entry.name} has grids of its own, and cannot learn through the quantizers: "
                    f"set finetune.absorb to reround, or put {other} in export.formats instead"
                )
        return self

    @model_validator(mode="after")
    def _the_teacher_is_used(self) -> Self:
        if self.teacher.model and not self.run.needs_teacher:
            raise ValueError(
                f"teacher.model is set, but {self.finetune.objective} learns from no teacher: "
                "empty it, or set finetune.objective to distill"
            )
        return self

    @model_validator(mode="after")
    def _the_scorer_is_used(self) -> Self:
        if self.task.scorer != "auto" and self.run.needs_teacher:
            raise ValueError(
                f"task.scorer is set, but {self.finetune.objective} scores no replies: "
                "set finetune.objective to sft, or task.scorer to auto"
            )
        return self

    @model_validator(mode="after")
    def _something_learns(self) -> Self:
        if self.finetune.epochs and not self.lr and self.compress.mode == "none":
            raise ValueError(
                "lr is 0 and compress.mode is none, so nothing would learn: "
                "raise lr, or set finetune.epochs to 0"
            )
        if self.finetune.epochs and not self.lr and not self.finetune.scale_lr:
            raise ValueError(
                "lr and finetune.scale_lr are both 0, so nothing would learn: "
                "raise one, or set finetune.epochs to 0"
            )
        return self
