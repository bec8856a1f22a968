"""Each stage's memory, disk and time, worked out from the model's config and the parameters.

Stages size their batches and stream blocks by themselves, so a stage's memory here is the least
with which it runs. It leaves out mapped files, which the kernel can drop at any time.
"""

import copy
import math
import os
from itertools import accumulate
from operator import add
from typing import NamedTuple

from transformers import PreTrainedConfig

from stages.core.data import sizes
from stages.core.data.settings import held_out
from stages.core.model import dequantizing, devices, loading, original_model
from stages.core.pipeline.settings import Params
from stages.core.pipeline.workload import Model, Work, work_of
from stages.core.quant import footprint
from stages.core.train import memory

# In a second, on one core and on a GPU like the H100. The first three count weights × tokens.
RATES = {
    "forward": (4.5e10, 1.5e14),
    "training": (1.1e10, 3e13),
    "rounding": (1.3e10, 2.9e13),  # in `sensitivity`, and again in `compress`
    "decoding": (5e9, 1.5e12),  # bytes of weights and of the KV cache that are read
    "decoding steps": (1e3, 1e4),  # of one block, however little it reads
    "placing": (1e9, 4e9),  # bytes of weights that are loaded or unpacked
    "streaming": (math.inf, 2e10),  # bytes of the blocks that are brought again for each step
}
_WRITING_RATE, _START_SECONDS = 3.3e8, 10  # bytes of outputs with DVC's hashing; a stage's imports
_TOKENS_PER_ROUNDING = 4000  # The rounding itself costs as much as calibrating on so many.
_USUAL_EPOCHS, _MOST_ROWS = 3, 512
_TEST_TEXT_TOKENS, _SAMPLE_TOKENS = 10_000, 1280
_LIBRARIES, USUAL_GPU = 1e9, 80e9  # bytes


class Need(NamedTuple):
    """What one process of a stage takes, in bytes but for the `seconds`."""

    seconds: float = 0
    gpu: float = 0
    host: float = 0
    disk: float = 0  # that its outputs keep
    working_disk: float = 0  # that it takes besides while it runs


class Estimate(NamedTuple):
    """The needs of each costly stage, in the pipeline's order."""

    stages: dict[str, Need]
    exports: dict[str, int]  # the bytes of each format's weights
    work: Work

    @property
    def seconds(self) -> float:
        return sum(need.seconds for need in self.stages.values())

    @property
    def disk(self) -> float:
        """The most that out/ holds at any time. DVC's cache links to its files."""
        kept = accumulate(need.disk for need in self.stages.values())
        return float(max(map(add, kept, (need.working_disk for need in self.stages.values()))))


class _Machine:
    """What each kind of work takes there."""

    def __init__(self, where: devices.Placement, gpu_bytes: float) -> None:
        self.has_gpu, self._gpu_bytes = where.device.type == "cuda", gpu_bytes
        self.itemsize, cores = where.dtype.itemsize, len(os.sched_getaffinity(0))
        self.cpu_rates = {kind: cores * core for kind, (core, _) in RATES.items()}
        gpu_rates = {kind: gpu for kind, (_, gpu) in RATES.items()}
        self.rates = gpu_rates if self.has_gpu else self.cpu_rates

    def passes(self, model: Model, tokens: float) -> float:
        """Returns the seconds to place the model, and to run it on so many tokens."""
        placing = self.itemsize * model.weights / self.rates["placing"]
        return float(placing + tokens * model.active / self.rates["forward"])

    def generation(self, model: Model, tokens: float, length: int) -> float:
        """Returns the seconds to write so many tokens, in rows of that length."""
        weights, row = self.itemsize * model.weights, self.itemsize * model.cache * length
        resident, rows = weights, _MOST_ROWS / 8
        if self.has_gpu:
            resident = weights if weights < 0.85 * self._gpu_bytes else 0.6 * self._gpu_bytes
            rows = min(_MOST_ROWS, max(1, 0.8 * (self._gpu_bytes - resident) // max(1, row)))
        step = weights / self.rates["decoding"] + (weights - resident) / self.rates["streaming"]
        step += model.depth / self.rates["decoding steps"]
        steps, cached = math.ceil(tokens / length / rows) * length, tokens * row / 2
        return float(steps * step + cached / self.rates["decoding"] + self.passes(model, tokens))

    def completed(self, need: Need) -> Need:
        """Adds what every stage takes. Without a GPU, the host holds that part too."""
        host, gpu = _LIBRARIES + need.host + need.gpu * (not self.has_gpu), need.gpu * self.has_gpu
        seconds = need.seconds + _START_SECONDS + need.disk / _WRITING_RATE
        return need._replace(host=host, gpu=gpu, seconds=seconds)


def of(
    config: PreTrainedConfig,
    teacher: PreTrainedConfig,
    p: Params,
    where: devices.Placement,
    ranks: int = 1,
    gpu_bytes: float = USUAL_GPU,
    merges: bool = False,
) -> Estimate:
    """Returns the estimate for a run on `where`. It `merges` if `model` is an adapter."""
    model, work, machine, run = Model(config), work_of(config, p), _Machine(where, gpu_bytes), p.run
    suited, half = sizes.of(config, p.data.seqlen), 2 * model.weights
    is_small = original_model.is_small(config)
    running = model.least_bytes(machine.itemsize, work.longest)
    length = suited.answer if p.wwb.max_new_tokens == "auto" else p.wwb.max_new_tokens
    scored, answered = _TEST_TEXT_TOKENS + work.held_out * 2 // 3, p.wwb.samples * length
    answered += held_out(p.data)["test"] * suited.answer * (run.kind == "task")
    seconds = machine.passes(model, scored) + machine.generation(model, answered, length)
    states = 4 * scored * model.width + 2 * model.head
    scoring = Need(seconds, model.least_bytes(4 if is_small else 2, work.longest), 0, 0, states)

    def tuning(tokens: float, tuned: float, output: float) -> Need:
        """It holds each block's input, one block's backward pass, logits, and AdamW's state."""
        seconds = machine.passes(model, 0) + tokens * model.active / machine.rates["training"]
        step = memory.microbatch_bytes(model.skeleton, where, work.longest)
        state = 16 * tuned / (ranks if p.finetune.sharding == "fsdp" else 1)
        held = model.least_bytes(machine.itemsize, 0) + 4 * model.block + step + state
        return Need(seconds / ranks, held, output, output, 2 * 16 * tuned)

    epochs = _USUAL_EPOCHS**run.learns if p.finetune.epochs == "auto" else p.finetune.epochs
    is_full, trained = p.finetune.trainable == "full", epochs * work.train
    tuned = model.weights if is_full else p.compress.lora_rank * sum(map(sum, model.shapes))
    exports = {entry.name: model.export_bytes(entry, p) for entry in p.export.entries()}
    merge = _dequantizing(p.model, config)
    merge = Need(host=2 * half, disk=2 * half, working_disk=merge.disk) if merges else merge
    if p.teacher.model and run.has_other_teacher:
        copied = _dequantizing(p.teacher.model, teacher)
        merge = merge._replace(host=max(merge.host, copied.host), disk=merge.disk + copied.disk)
    stages = {"merge": merge} if merge.disk else {}
    for entry in p.export.entries():
        if "runtime" in entry.parts:  # It has a 16-bit graph, which the runtime lays out anew.
            seconds = half / machine.cpu_rates["placing"] + half / _WRITING_RATE
            stages[f"prepare@{entry.name}"] = Need(seconds, 0, half, half, half)
    if any(source.source == "self" for source in p.data.sources()):
        queues = work.train, work.held_out
        seconds = sum(machine.generation(model, tokens, suited.answer) for tokens in queues)
        stages["tokenize"] = Need(seconds, running)
    mixed = work.calibration * sizes.mix_share(p.data.mix, p.data.is_shipped_self)
    if (mixed := mixed - sizes.WRITTEN_TOKENS) > 0 and not p.compress.is_plain:
        stages["calibration"] = Need(machine.generation(model, mixed, suited.window), running)
    if run.needs_teacher:
        taught = Model(teacher) if run.has_other_teacher else model
        held = taught.least_bytes(machine.itemsize, work.longest)
        cached = 2 * ((work.train + work.held_out) * taught.width + taught.head)
        stages["teacher"] = Need(machine.passes(taught, work.train / ranks), held, disk=cached)
    stages["references"] = scoring._replace(disk=states, working_disk=0)
    if run.tunes_in_float:
        stages["tune_float"] = tuning(trained * (1 - run.frozen_share), tuned, 4 * tuned)
        whole = half * (is_full or run.stays_float)
        stages["export_float"] = scoring._replace(host=whole, disk=states + whole)
    if p.rotate.method == "learned":  # It holds its rotated weights, and their gradients.
        stages["rotate"] = tuning(p.rotate.steps * p.rotate.batch_size * work.longest, half / 8, 0)
    measuring, rounding = _rounding(model, work.calibration, machine, p.compress.device == "cpu")
    if p.compress.needs_sensitivity:
        stages["sensitivity"] = measuring
    for entry in p.export.entries():
        name, size = entry.name, exports[entry.name]
        init = p.compress.init if "compress.init" in entry.parts["grids"].parameters else "gptq"
        need = {"rtn": Need(gpu=4 * model.block), "awq": rounding._replace(gpu=4 * half)}.get(
            init, rounding
        )
        if init == "gptq" and not p.compress.needs_sensitivity:  # It then measures for itself.
            need = need._replace(
                seconds=2 * need.seconds, working_disk=need.working_disk + measuring.disk
            )
        stages[f"compress@{name}"], score = need._replace(disk=size), scoring
        if "runtime" in entry.parts:  # On the CPU, it runs all of a small model's scores.
            products = (scored + answered if is_small else _SAMPLE_TOKENS) * model.active
            score = score._replace(
                seconds=score.seconds + 2 * products / machine.cpu_rates["forward"], host=size
            )
        seconds = score.seconds + 2 * machine.passes(model, scored)
        stages[f"score_initial@{name}"] = score._replace(seconds=seconds, disk=size)
        if run.tunes_rounded:
            moved = model.weights / 64 + tuned * (run.frozen_share < 1 and not run.tunes_in_float)
            share = run.frozen_share if run.tunes_in_float else 1
            stages[f"finetune@{name}"] = tuning(trained * share, moved, size)
            stages[f"export@{name}"] = Need(machine.passes(model, 0), host=score.host, disk=size)
        score = score if run.tunes_rounded else Need()
        if p.speed.enabled and "timer" in entry.parts:  # It times the 16-bit graph too.
            read = half * model.active / model.weights * (1 + p.speed.runs) * p.speed.new_tokens
            score = score._replace(
                seconds=score.seconds + read / machine.cpu_rates["decoding"], host=half
            )
        stages[f"score@{name}"] = score
    return Estimate({name: machine.completed(need) for name, need in stages.items()}, exports, work)


def _dequantizing(name: str, config: PreTrainedConfig) -> Need:
    """It holds one file, which may be a whole stack of experts, and a matrix twice in fp32."""
    if not (disk := dequantizing.disk_bytes(name, config)):
        return Need()
    shapes = [weight.shape for weight in loading.on_meta(copy.deepcopy(config)).parameters()]
    file = max(min(dequantizing.FILE_BYTES, disk), *(2 * shape.numel() for shape in shapes))
    return Need(host=file + 8 * max(shape[-2:].numel() for shape in shapes), disk=disk)


def _rounding(model: Model, tokens: int, machine: _Machine, on_cpu: bool) -> tuple[Need, Need]:
    """Returns the needs of measuring and of GPTQ: two copies of a block, statistics and factors."""
    matrix, side = max(shape.numel() for shape in model.shapes), max(map(max, model.shapes))
    held = 12 * model.block + 4 * (5 * side**2 + 8 * matrix)
    products = tokens * model.active + _TOKENS_PER_ROUNDING * model.weights
    seconds = products / (machine.cpu_rates if on_cpu else machine.rates)["rounding"]
    need = Need(seconds, host=held) if on_cpu else Need(seconds, held)
    measured = footprint.sensitivity_bytes(model.skeleton, tokens)
    saves = footprint.sensitivity_disk_bytes(model.skeleton, tokens) - measured
    rounding = need._replace(working_disk=footprint.gptq_disk_bytes(model.skeleton, tokens))
    return need._replace(disk=measured, working_disk=saves), rounding
