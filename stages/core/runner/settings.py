"""All parameters of the language-model pipeline."""

from typing import Self

from pydantic import NonNegativeFloat, model_validator

from stages.core.base.settings import Name, Runtime, Section, Seed
from stages.core.data.settings import Chat, Data, Need
from stages.core.export.settings import Evaluate, Export
from stages.core.llama_cpp.settings import Gguf
from stages.core.quant.settings import Compress
from stages.core.reporting.settings import Gates
from stages.core.rotation.settings import Rotate
from stages.core.scoring.settings import LmEval, Selection, Speed, Wwb
from stages.core.teacher.settings import Teacher
from stages.core.train.settings import Finetune, Route, Wandb

_REFINING_SEQUENCES = 8 * Finetune().batch_size  # fixed, so that a new batch size keeps the corpus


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
    export: Export = Export()
    gguf: Gguf = Gguf()
    """written if export.formats has gguf"""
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
    def has_other_teacher(self) -> bool:
        """Whether the model learns from another than itself."""
        return self.teacher.model not in (None, self.model)

    @property
    def route(self) -> Route:
        """How the model is tuned, if it has weights that are coarse enough to get adapters."""
        init = None if self.compress.mode == "none" else self.compress.init
        return self.finetune.route(init, True, self.has_other_teacher)

    @property
    def tunes_in_float(self) -> bool:
        """Whether anything is rounded from a tuned float model. GGUF's own grids always are."""
        learns = self.finetune.epochs and self.finetune.aim.learns_anew(self.has_other_teacher)
        return self.route.in_float or bool(learns and self.export.gguf)

    @property
    def needs_sensitivity(self) -> bool:
        """Whether GPTQ or a budget will ask how much each weight matters."""
        return self.compress.needs_sensitivity or self.export.gguf

    @property
    def calibrates(self) -> bool:
        """Whether anything will read the calibration."""
        uses_awq = self.compress.mode != "none" and self.compress.init == "awq"
        return self.needs_sensitivity or uses_awq

    @property
    def gguf_limit_mb(self) -> float | None:
        """What bounds the GGUF file besides its type: a size budget does, if no type was chosen."""
        return self.compress.size_mb if self.export.gguf and self.gguf == Gguf() else None

    @property
    def keeps_documents(self) -> bool:
        """Whether text files are read as whole documents, whose ends the model learns."""
        reads_rows = any(one.source != "self" for one in self.data.sources())
        return reads_rows and not self.finetune.aim.needs_teacher

    @property
    def only_refines(self) -> bool:
        """Whether tuning only brings a model closer to itself after GPTQ, which takes few steps."""
        after_gptq = self.compress.init == "gptq" and self.compress.mode != "none"
        from_itself = self.finetune.aim.needs_teacher and not self.teacher.model
        return after_gptq and from_itself and self.rotate.method != "learned"

    @property
    def training_need(self) -> Need:
        """What `data.samples` asks of the sources."""
        if self.data.samples != "auto":
            return Need(self.data.samples)
        if not self.finetune.aim.needs_teacher:
            return Need()
        tuning = Need(_REFINING_SEQUENCES) if self.only_refines else Need(calibrations=1)
        if self.data.is_shipped_self and self.data.mix == "auto":  # The mix alone calibrates.
            return tuning
        return Need(tuning.sequences, tuning.calibrations + 1, self.compress.calibration_samples)

    @property
    def needs_replies(self) -> bool:
        """Whether the user's gates need held-out conversations, which only the data can show."""
        return self.gates.is_number("min_exact_match")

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
        if self.finetune.aim.needs_teacher:
            reasons["min_exact_match"] = (
                f"{self.finetune.objective} scores no replies: set finetune.objective to sft"
            )
        elif not self.keeps_documents and not self.data.test:
            reasons["min_exact_match"] = (
                "data.source is self, which has no expected replies: name conversations there"
            )
        if not self.route.in_float:
            reasons["min_gain_kept"] = (
                "this run does not tune the model in float before it rounds it: set "
                "finetune.absorb to reround, with finetune.epochs above 0 and "
                "finetune.frozen_share below 1"
            )
        return reasons

    @model_validator(mode="after")
    def _the_teacher_is_used(self) -> Self:
        if self.teacher.model and not self.finetune.aim.needs_teacher:
            raise ValueError(
                f"teacher.model is set, but {self.finetune.objective} learns from no teacher: "
                "empty it, or set finetune.objective to distill"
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
