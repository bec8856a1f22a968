"""Each stage's peak memory and disk, calculated from the model's config and the parameters.

Memory leaves out mapped files, which the kernel can drop at any time.
"""

from dataclasses import dataclass, replace

from transformers import PreTrainedConfig

from stages.core.data import sizes as auto_sizes
from stages.core.data.settings import held_out
from stages.core.evaluation.settings import Selection, Wwb
from stages.core.model import streaming
from stages.core.model.devices import CPU, Placement
from stages.core.pipeline import model_sizes, tuning_memory, workload
from stages.core.pipeline.model_sizes import Sizes
from stages.core.pipeline.settings import Params
from stages.core.pipeline.workload import Workload
from stages.core.quant import footprint
from stages.core.quant.gptq import block_runner

# What the imports take: GenAI; torch with Transformers; then with NNCF, and with optimum besides.
_GENAI, _TORCH, _NNCF, _OPTIMUM = 500e6, 560e6, 720e6, 900e6
_ENCODER = 250e6  # activations of the similarity model, whose weights stay mapped
_SPARE = 2**30
_PROMPT_TOKENS = 64
_ALLOCATOR = 1.1  # for a GPU's caching allocator and its context
# How many square arrays of the widest layer's inputs are held at once: statistics and factors.
_SQUARES_TO_MEASURE, _SQUARES_TO_ROUND = 7, 12


@dataclass(frozen=True)
class Need:
    """The bytes that one process of a stage takes at its peak."""

    host: float
    gpu: float = 0
    disk: float = 0  # that its outputs keep
    working_disk: float = 0  # that it takes besides while it runs
    advice: str = "choose a smaller model"


@dataclass(frozen=True)
class Estimate:
    """The needs of each costly stage, in the pipeline's order, and the sizes of the two models."""

    stages: dict[str, Need]
    checkpoint_bytes: int
    export_bytes: int
    work: Workload
    seconds: float

    def disk(self) -> float:
        """Returns the most that out/ and DVC's cache hold. The cache copies a stage's outputs."""
        kept = sum(one.disk for one in self.stages.values())
        return 2 * kept + max(one.working_disk for one in self.stages.values())


def of(
    config: PreTrainedConfig, teacher: PreTrainedConfig, p: Params, where: Placement, ranks: int = 1
) -> Estimate:
    """Returns the estimate for a run on `where`, with so many `ranks`."""
    work = workload.of(config, p)
    calibration = work.calibration
    sizes = model_sizes.of(config, p.compress, p.rotate.method != "none", calibration)
    taught = model_sizes.of(teacher, p.compress.model_copy(update={"mode": "none"}))
    plan = _Calculation(sizes, work, p, where)
    stages = {}
    if any(one.source == "self" for one in p.data.sources()):
        rows = min(p.data.batch_size, max(work.train, work.held_out) // work.seqlen)
        stages["corpus"] = plan.generation(rows, work.seqlen, "lower data.batch_size")
    if not p.compress.is_plain and p.data.mix != 0 and calibration > auto_sizes.WRITTEN_TOKENS:
        window = auto_sizes.of(config, p.data.seqlen).window
        stages["calibration"] = plan.generation(p.data.batch_size, window, "lower data.batch_size")
    if p.wwb.samples:
        stages["references"] = plan.answers(p.wwb, work.answer, "lower wwb.batch_size")
    if p.finetune.select_by == "similarity":
        stages["selection"] = plan.answers(
            p.selection, p.selection.max_new_tokens, "lower selection.batch_size"
        )
    stages["export_original"] = plan.trace()
    exact = _Calculation(sizes, work, p, Placement(where.device, CPU.dtype))
    stages["evaluate_original"] = exact.hidden_states(sizes, 1024, 4 * held_out(p.data)["test"])
    if distils := p.run.needs_teacher:
        tokens = p.teacher.batch_size * work.seqlen
        rows = work.train // work.seqlen + held_out(p.data)["validation"]
        stages["teacher"] = plan.hidden_states(taught, tokens, 2 * rows)
    if p.rotate.method != "none":
        stages["rotate"] = plan.rotation(ranks)
    if p.run.tunes_in_float:
        tuned = 4 * tuning_memory.trained(sizes, p, "float")
        stages["tune_float"] = replace(
            plan.tuning("float", taught.head * distils, ranks), disk=tuned
        )
    rounds = _Calculation(sizes, work, p, CPU) if p.compress.device == "cpu" else plan
    if p.compress.needs_sensitivity:
        stages["sensitivity"] = rounds.sensitivity(calibration)
    stages["compress"] = rounds.compression(calibration)
    if p.compress.mode != "none":
        stages["baseline"] = plan.baseline()
    stages["export_initial"], stages["evaluate_initial"] = plan.export(), plan.evaluation()
    if p.run.tunes_rounded:
        stages["finetune"] = _finetune(plan, taught.head * distils, ranks)
    stages["export_tuned"], stages["evaluate_tuned"] = plan.export(tuned=True), plan.evaluation()
    for name in p.export.formats:
        stages[f"export_{name.replace('-', '_')}"] = plan.other_format()
    stages["layers"] = plan.layers()
    if p.speed.enabled:
        stages["speed"] = plan.speed()
    stages["export"] = Need(0, disk=sizes.export_bytes)
    seconds = workload.seconds(sizes, work, p, plan.gpu)
    return Estimate(stages, sizes.stored_bytes * sizes.weights, sizes.export_bytes, work, seconds)


def _finetune(plan: "_Calculation", teacher_head: int, ranks: int) -> Need:
    """The stage takes its phases one after another, and keeps the files of both."""
    s, p = plan.s, plan.p
    route = p.run
    shares: dict[tuning_memory.Phase, float] = {
        "quantizer": (1 - route.frozen_share) * (not route.tunes_in_float),
        "frozen": route.frozen_share,
    }
    needs = [plan.tuning(phase, teacher_head, ranks) for phase, share in shares.items() if share]
    return Need(
        max(need.host for need in needs),
        max(need.gpu for need in needs),
        s.export_bytes * bool(p.finetune.epochs),
        sum(need.working_disk for need in needs),
        max(needs, key=lambda need: (need.gpu, need.host)).advice,
    )


class _Calculation:
    def __init__(self, sizes: Sizes, work: Workload, p: Params, where: Placement) -> None:
        self.s, self.work, self.p, self.where = sizes, work, p, where
        self.quantized = p.compress.mode != "none"
        self.gpu, self.bytes = where.device.type == "cuda", where.dtype.itemsize

    def need(self, host: float, device: float, advice: str, **disk: float) -> Need:
        if self.gpu:
            return Need(host, _ALLOCATOR * device, advice=advice, **disk)
        return Need(host + device, advice=advice, **disk)

    def generation(self, rows: int, length: int, advice: str) -> Need:
        s = self.s
        prefill = _PROMPT_TOKENS * s.activations
        each = 4 * (2 * length * s.cache + prefill + 4 * s.vocabulary)
        narrow = self.bytes < 4 and s.stored_bytes < 4  # One matrix at a time is then widened.
        weights = 2 * s.weights + 4 * s.head if narrow else 4 * s.weights
        return self.need(_TORCH, weights + rows * each, advice)

    def answers(self, settings: Wwb | Selection, length: int, advice: str) -> Need:
        rows = min(settings.batch_size, settings.samples)
        return self.generation(rows, _PROMPT_TOKENS + length, advice)

    def hidden_states(self, s: Sizes, tokens: int, bytes_per_position: int) -> Need:
        resident = self.bytes * (s.weights - s.outside)
        if not self.gpu and resident > streaming.HOST_RESIDENT_BYTES:
            block = self.bytes * s.block
            resident = (streaming.HOST_RESIDENT_BYTES // block + 1) * block
        if self.gpu and self.bytes == 4:  # Scoring streams what does not fit.
            resident = min(resident, 2 * (s.weights - s.outside))
        head = (4 + 2 + 4 * (self.bytes < 4)) * s.head  # It is compared with its 16-bit copy.
        device = resident + self.bytes * (s.outside + tokens * s.activations) + head
        disk = bytes_per_position * self.work.seqlen * s.width + s.stored_bytes * s.head
        return self.need(_TORCH, device, "lower teacher.batch_size", disk=disk)

    def trace(self) -> Need:
        s = self.s
        narrowed = 2 * s.weights * (s.stored_bytes != 2)  # A 16-bit checkpoint stays mapped.
        checked = 2 * s.weights  # GenAI lays the weights out anew.
        return Need(
            _OPTIMUM + s.blocks * 2e6 + max(narrowed, checked), 0, 2 * s.weights, 2 * s.weights
        )

    def rotation(self, ranks: int) -> Need:
        s, own = self.s, self.p.rotate
        host = _NNCF + 4 * (s.outside + s.block + 3 * s.head)
        if own.method != "learned":
            return Need(host)
        blocks = 1 if own.gradient_checkpointing else s.blocks
        activations = own.microbatch_size * self.work.seqlen * blocks * s.activations
        shards = ranks if self.p.finetune.sharding == "fsdp" else 1
        weights = (2 * self.bytes + s.stored_bytes) * s.weights // shards
        device = weights + self.bytes * activations + 4 * 6 * s.head
        return self.need(host, device, "set rotate.gradient_checkpointing to true")

    def sensitivity(self, tokens: int) -> Need:
        """It holds one block where the rounding holds two, but all of that block's statistics."""
        s = self.s
        passing = s.measuring_bytes - s.sensitivity_bytes
        return self.gptq(
            tokens, _SQUARES_TO_MEASURE, disk=s.sensitivity_bytes, working_disk=passing
        )

    def compression(self, tokens: int) -> Need:
        s, settings = self.s, self.p.compress
        rotated = 4 * s.weights * (self.p.rotate.method != "none")
        disk = s.export_bytes if self.quantized else rotated
        if not self.quantized or settings.init == "rtn":
            return self.need(_TORCH + s.outside, 4 * s.matrix, Need.advice, disk=disk)
        if settings.init == "awq":
            statistics = tokens // self.work.seqlen * s.blocks * s.activations
            device = 4 * (2 * s.weights + statistics + self.work.seqlen * s.vocabulary)
            return self.need(_NNCF + s.weights, device, "set compress.init to gptq", disk=disk)
        return self.gptq(tokens, _SQUARES_TO_ROUND, disk=disk, working_disk=s.gptq_disk_bytes)

    def gptq(self, tokens: int, squares: int, **disk: float) -> Need:
        s = self.s
        at_once = footprint.GPTQ_TOKENS_AT_ONCE["cuda" if self.gpu else "cpu"]
        streams = footprint.GPTQ_STREAMS * 4 * tokens * s.width
        streams = min(streams, _SPARE)  # They take more only while there is room, which is no need.
        cached = min(block_runner.CACHE_BYTES, 4 * 2 * tokens * s.widest)
        floats = 2 * s.block + squares * s.widest**2 + 8 * s.matrix + s.expert_moments
        floats += min(at_once, tokens) * s.activations + s.head * self.gpu
        device = 4 * floats + cached + streams * (not self.gpu)
        host = _TORCH + 4 * s.outside
        return self.need(host, device, "lower compress.calibration_samples", **disk)

    def tuning(self, phase: tuning_memory.Phase, teacher_head: int, ranks: int) -> Need:
        s, p = self.s, self.p
        shards, learns = ranks if p.finetune.sharding == "fsdp" else 1, bool(p.finetune.epochs)
        parts = tuning_memory.lasting(s, p, phase, self.bytes, shards)
        if not self.gpu and phase == "quantizer" and p.compress.init == "gptq":
            parts.pop("frozen weights", 0)  # They stay mapped.
        passing = tuning_memory.passing(
            s, p, self.work.seqlen, phase, self.bytes, self.gpu, shards
        ).values()
        device = sum(parts.values()) + 4 * teacher_head + 4 * s.head * (self.bytes < 4)
        device += sum(passing) if learns else max(passing)  # Validation keeps none.
        tuned = 4 * tuning_memory.trained(s, p, phase)
        state = tuned if phase == "float" else s.code_bytes + 2 * s.groups
        host = _NNCF + (2 * state if learns else 4 * s.groups) + 4 * s.head * self.gpu
        advice = (
            "set finetune.gradient_checkpointing to true, or lower finetune.microbatch_size "
            "or compress.lora_rank"
        )
        return self.need(host, device, advice, working_disk=2 * learns * (3 * tuned + state))

    def export(self, tuned: bool = False) -> Need:
        s = self.s
        checked = 4 * (s.outside + s.block + 3 * min(256, self.work.seqlen) * s.vocabulary)
        float_model = 4 * s.weights * (tuned and not self.quantized)
        peak = max(s.export_bytes + checked, float_model)
        return Need(_TORCH + peak, disk=s.export_bytes + float_model)

    def other_format(self) -> Need:
        """Either format takes up to a fifth more than OpenVINO's, and one has a 16-bit head."""
        s = self.s
        return Need(_TORCH + 4 * s.head + 8 * s.matrix, disk=1.2 * s.export_bytes + s.head)

    def comparing(self) -> float:
        s = self.s
        return 4 * (s.head + 8 * 128 * s.vocabulary + self.work.seqlen * s.cache)

    def evaluation(self) -> Need:
        s, wwb = self.s, self.p.wwb
        rows, length = min(wwb.batch_size, wwb.samples), _PROMPT_TOKENS + self.work.answer
        # The prompts' logits exist twice: in OpenVINO, and as the copy that it returns.
        generating = 4 * rows * (length * s.cache + 2 * _PROMPT_TOKENS * s.vocabulary)
        peak = max(generating + _ENCODER, self.comparing())
        return Need(_OPTIMUM + s.export_bytes + peak, advice="lower wwb.batch_size")

    def baseline(self) -> Need:
        """It also holds the codes that it rounds first."""
        codes = self.s.export_bytes
        return Need(_OPTIMUM + 2 * codes + self.comparing(), working_disk=codes)

    def layers(self) -> Need:
        s = self.s
        tokens = min(4, held_out(self.p.data)["test"]) * min(256, self.work.seqlen)
        traces = tokens * (6 * s.blocks * s.width + 2 * s.activations)
        return Need(_TORCH + 4 * (s.outside + s.block + traces))

    def speed(self) -> Need:
        return Need(_GENAI + 2 * self.s.weights, advice="set speed.enabled to false")
