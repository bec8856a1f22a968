"""Runs each kind of the pipeline's work on the emulated GPU, and returns what it counts.

Everything has its real shapes, batches and depth, unless a method says what it scales up.
"""

import copy
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import pytest
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from benchmarks import hollow
from stages.core.data import batches, builtin_texts, examples
from stages.core.model import (
    attention,
    batching,
    blocks,
    decoding,
    devices,
    forward,
    heads,
    loading,
    residence,
    rows,
    slots,
    spilling,
    streaming,
)
from stages.core.model.ranks import ALONE
from stages.core.pipeline import artifacts, checks
from stages.core.quant import artifact, compression, schemes, sensitivity
from stages.core.quant.gptq import ldlq, sequential
from stages.core.quant.grid import round_to_nearest
from stages.core.quant.settings import Compress
from stages.core.train import loop, objectives, optimizers, tuning
from stages.core.train.checkpoints import Best
from stages.core.train.learner import Learner
from stages.core.train.settings import Finetune
from stages.core.train.trainable import peft_lora
from tests import emulated_gpu

Costs = Counter[str]  # those of the emulated GPU, with `steps` of decoding and bytes of `disk`
WHERE = devices.Placement(torch.device("cuda", 0), torch.bfloat16)
_PLENTY = 2**42  # bytes of the host's memory and of its disk


def total(*parts: Costs | tuple[float, Costs]) -> Costs:
    """Returns the sum of the parts, each perhaps times a factor, with their highest peak."""
    summed = Costs()
    for factor, costs in (part if isinstance(part, tuple) else (1, part) for part in parts):
        for key, count in costs.items() if factor else ():
            summed[key] = (
                max(summed[key], count) if key == "peak" else summed[key] + round(factor * count)
            )
    return summed


def sequences(count: int, length: int) -> examples.Examples:
    """Returns so many of that length."""
    tokens = np.random.default_rng(0).integers(2, 256, size=(count, length)).tolist()
    return examples.join(map(builtin_texts.scored_whole, tokens))


@contextmanager
def on_gpu(config: PreTrainedConfig, cap: int) -> Iterator["Work"]:
    """Yields the means to count, for a GPU of `cap` bytes on a host that lacks nothing."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "host_memory", lambda: (_PLENTY, _PLENTY))
        patch.setattr(checks, "free_disk", lambda _: _PLENTY)
        patch.setattr(forward, "relative_error", lambda *_: 0.0)  # Checks of values must pass.
        patch.setattr(torch, "get_num_threads", lambda: 1)  # The modes see only this thread.
        patch.setattr(spilling, "SAVE_SECONDS", math.inf)
        patch.setattr(ldlq, "_MOST_RUN_LOSS", math.inf)  # Values would shorten some runs.
        for name in ("is_autocast_enabled", "get_autocast_dtype"):  # The emulation has the CPU's.
            patch.setattr(torch, name, partial(lambda real, *_: real("cpu"), getattr(torch, name)))
        for module in (spilling, heads):
            patch.setattr(module, "save_file", hollow.save_file)
        with hollow.Hollow(), emulated_gpu.emulated(patch, cap=cap) as gpu:
            yield Work(config, gpu.costs, Path(folder), patch)


class Work:
    """The kinds of work, for one model on one GPU."""

    def __init__(self, config: PreTrainedConfig, costs: Costs, folder: Path, patch: Any) -> None:
        self._config, self._costs, self._folder, self._patch = config, costs, folder, patch
        self.depth = config.num_hidden_layers

    def _count(self, work: Callable[[], object]) -> Costs:
        torch.cuda.reset_peak_memory_stats()
        before = self._costs.copy()
        with torch.no_grad():
            work()
        return Costs(dict(self._costs - before) | {"peak": self._costs["peak"]})

    def _mapped(self, depth: int | None = None) -> PreTrainedModel:
        devices.free_memory()
        config = copy.deepcopy(self._config)
        config.num_hidden_layers = depth or self.depth
        model = loading.skeleton(config).eval()
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                stored = hollow.empty(weight.shape, torch.bfloat16).cpu()
                setattr(module, name, torch.nn.Parameter(stored, requires_grad=False))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, torch.ones(buffer.shape, dtype=buffer.dtype))
        return model

    @contextmanager
    def placed(self) -> Iterator[Costs]:
        """Yields the costs of placing the model, which `passes` and `generation` then use."""
        self._model = self._mapped()
        yield self._count(lambda: streaming.place(self._model, {}, WHERE))
        del self._model

    def passes(self, count: int, length: int, logits: bool = False) -> Costs:
        """Hidden states, and perhaps their logits. One batch is run, and scaled up."""
        model, device = self._model, WHERE.device
        batch = next(
            batches.by_tokens(sequences(count, length), batching.tokens_that_fit(model), device)
        )

        def run() -> None:
            hidden, head = forward.hidden_states(model, batch), heads.current(model, widened=False)
            for chunk in hidden.split(1024) if logits else ():
                head(chunk).log_softmax(-1)
            hidden.cpu()

        return total((count / len(batch.indices), self._count(run)))

    def generation(self, count: int, prompt: int, new_tokens: int) -> Costs:
        """Rows that all reach their limit. One step at their mean length is run, and scaled up."""
        model, asked = self._model, [rows.Row([2] * prompt, new_tokens)] * count
        job = rows.Job(asked, [1], [], lambda: None, [[] for _ in asked], set(range(count)))
        with torch.no_grad(), attention.grouped_decoding(model):
            size = decoding.rows_that_fit(model, job, slots.token_bytes_if_suited(model) or 0)
            live = math.ceil(count / (rounds := math.ceil(count / size)))
            cache = slots.Slots(model, min(size, count), job.longest, graphs=False)
            at_once = max(1, min(live, 32 * live // prompt))
            reading = self._count(lambda: cache.read(0, [[2] * prompt] * at_once))
            length = prompt + new_tokens // 2
            inputs = torch.full((2, live, 1), length - 1, device=WHERE.device)
            step = self._count(lambda: cache.step(inputs[0] * 0, inputs[1], length).argmax(-1))
        return total((count / at_once, reading), (rounds * new_tokens, step + Costs(steps=1)))

    def unpacking(self) -> Costs:
        """What an export's codes add to placing the model. One block is run, and scaled up."""
        ((name, block),) = blocks.find(model := self._mapped(1)).items()
        weights, codes = dict(block.named_parameters(name)), self._rounded(model)
        costs = self._count(
            lambda: residence.compute(weights, codes.replacements(WHERE.device), WHERE)
        )
        return total((self.depth, costs))

    def _rounded(self, model: PreTrainedModel) -> artifact.QuantizedModel:
        rounded = cache(
            lambda shape, grid: round_to_nearest(hollow.empty(shape, torch.float32), grid)
        )
        return artifact.QuantizedModel(
            {
                name: rounded(model.get_parameter(name).shape, grid).map(
                    lambda part: hollow.empty(part.shape, part.dtype).cpu()
                )
                for name, grid in schemes.assign(model, Compress()).items()
            }
        )

    def rounding(self, calibration: examples.Examples) -> tuple[Costs, Costs]:
        """`sensitivity` and `compress`. What a second block adds to one is scaled up."""
        device, measured = WHERE.device, []
        for depth in (1, 2):
            folder, model = self._folder / f"measured{depth}", self._mapped(depth)
            costs = self._count(
                partial(sensitivity.measured_inventory, model, {}, calibration, 0, folder, device)
            )
            measured.append(costs + Costs(disk=_file_bytes(folder)))
        measuring = total(measured[1], (self.depth - 2, measured[1] - measured[0]))

        model, block, round_blocks = self._mapped(2), Costs(), sequential.round_blocks
        work = self._folder / "rounding"

        def first_block(*given: Any) -> Iterator[Any]:
            before, written = self._costs.copy(), _file_bytes(work)
            yield from islice(round_blocks(*given), 1)
            block.update(self._costs - before + Costs(disk=_file_bytes(work) - written))

        method = compression.Method("gptq", calibration, folder, Compress())
        grids = schemes.assign(model, Compress())
        work.mkdir()
        with self._patch.context() as patch:
            patch.setattr(sequential, "round_blocks", first_block)
            costs = self._count(
                partial(compression.quantize, model, {}, grids, method, device, work)
            )
        return measuring, total(costs, Costs(disk=_file_bytes(work)), (self.depth - 1, block))

    def tuning(self, length: int, steps: int, validated: int, in_float: bool) -> Costs:
        """Adapters on the float model by `sft`, or else frozen codes by distillation.

        Two steps of one microbatch are run. The second is scaled up, and so is one of validation.
        """
        model, settings, parts = self._mapped(), Finetune(), []
        batch, teacher = sequences(settings.batch_size, length), self._folder / "teacher"
        data = objectives.Data(batch, batch, None if in_float else teacher)
        if data.teacher:
            _write_teacher(teacher, model, batch)

        def learn(learner: Learner, *_: Any) -> Best:
            training, validation = objectives.build(learner, data)
            optimizer = optimizers.make_optimizer(learner, settings, 1e-4)
            fit = loop.fitted(learner, [training, validation], settings)
            indices, before = range(fit.choice.microbatch_size), self._costs.copy()
            step = partial(loop.take_step, learner, optimizer, training, indices, settings, fit)
            first, second = (self._count(torch.enable_grad()(step)) for _ in range(2))
            scores = replace(validation, examples=sequences(len(indices), length)).scores
            scoring = self._count(lambda: scores(learner.model, fit.choice.microbatch_size, ALONE))
            parts.extend([Costs(dict(before - start) | {"peak": before["peak"]}), first])
            parts.append(total((steps * len(batch) / len(indices) - 1, second)))
            parts.append(total((validated / len(indices), scoring)))
            print(f"training in {fit.choice}")
            raise _CountedError

        codes = None if in_float else self._rounded(model)
        torch.cuda.reset_peak_memory_stats()
        start = self._costs.copy()
        with suppress(_CountedError):
            if codes:
                rounded = tuning.Start(codes, "gptq", 0, False, True, lambda: model, lambda _: {})
                phases: Any = SimpleNamespace(
                    data=data,
                    settings=settings,
                    frozen_share=1,
                    history=SimpleNamespace(entries=[]),
                    second=learn,
                )
                tuning.run(rounded, phases, cast(Any, None), WHERE, ALONE)
            working_bytes = objectives.least_bytes(model, WHERE, data)
            learn(
                peft_lora.learner(model, Compress().lora_rank, 0, WHERE, ALONE, [], working_bytes)
            )
        return total(*parts)


class _CountedError(Exception):
    """Ends the tuning once its steps are counted."""


def _write_teacher(folder: Path, model: PreTrainedModel, batch: examples.Examples) -> None:
    head = heads.current(model, widened=False)
    shape = int(batch.scored.sum()), head.weight.shape[1]
    artifacts.write_manifest(folder, shapes={"train": shape, "validation": shape})
    heads.save(head, folder / "head.safetensors")
    for part in ("train", "validation"):
        np.lib.format.open_memmap(folder / f"{part}.npy", "w+", np.float16, shape)


def _file_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
