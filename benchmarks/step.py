"""Times one optimizer step, and takes its peak memory: the stock NNCF loop, plain float, and ours.

Each contender has a process of its own, so that its memory is its own. They take turns step by
step, so that a busy spell on the machine falls on all of them.
"""

import argparse
import ctypes
import gc
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks import in_memory, stock
from stages.core.data import batches, examples, tokenization
from stages.core.model import devices, forward, heads, loading
from stages.core.pipeline import failures, pinning, pins
from stages.core.pipeline.sections import Runtime
from stages.core.pipeline.settings import Params
from stages.core.quant.settings import Compress
from stages.core.train import loop, optimizers
from stages.core.train.objectives import Distillation, TokenObjective
from stages.core.train.settings import Finetune
from stages.core.train.student import Student
from stages.core.train.teacher_cache import HiddenStates

CONTENDERS = {
    "shipped": "Stock NNCF loop, as shipped",
    "stock": "Stock NNCF loop, fp32 adapters",
    "float": "Plain float step",
    "adapters": "Ours, adapters",
    "frozen": "Ours, codes frozen",
}
LR = 1e-4
WHERE = devices.placement(Runtime())
CUDA = WHERE.device.type == "cuda"
_steps: list[Callable[[], float]] = []  # in a worker: its one contender


def prepare(contender: str, checkpoint: Path, options: argparse.Namespace) -> None:
    """Build the contender on the same tokens and targets as the others, and warm it up."""
    count = options.microbatches * options.microbatch_size
    tokenizer = tokenization.load_tokenizer(checkpoint)
    text = tokenization.encode_text(
        tokenizer, Path(Params().data.prompts).read_text(encoding="utf-8")
    )
    tokens = np.resize(np.array(text, np.int32), (count, options.seqlen))
    data = examples.join(examples.Example(row, np.ones(len(row), bool)) for row in tokens)
    settings = Compress(init="rtn", lora_rank=options.rank)

    model = loading.load(checkpoint, WHERE)
    micro = list(batches.in_order(data, range(count), options.microbatch_size, WHERE.device))
    pairs = [(b.tokens, forward.hidden_states(model, b).view(*b.tokens.shape, -1)) for b in micro]
    if contender in ("adapters", "frozen"):
        teacher_head = heads.verified(model, micro[0])
        student = _student(checkpoint, data, settings, frozen=contender == "frozen")
        if options.gradient_checkpointing:
            student.enable_gradient_checkpointing()
        step = _ours(student, data, pairs, teacher_head, options.microbatch_size)
    elif contender == "float":
        step = _float(model, pairs)
    else:
        step = _stock(model, pairs, settings, fp32_adapters=contender == "stock")
    del model
    if contender not in ("shipped", "stock") or options.tune_stock_allocator:
        devices.keep_freed_memory()
    step()  # Compilation and the optimizer's state belong to no timed step.
    _steps.append(step)
    _reset_peak()


def _student(
    checkpoint: Path, data: examples.Examples, settings: Compress, frozen: bool
) -> Student:
    start = in_memory.compress(loading.load(checkpoint), data, settings)
    model = loading.load(checkpoint)
    if frozen:
        return in_memory.frozen(model, start, WHERE)
    return in_memory.through_quantizers(model, start, settings, WHERE)


def _ours(
    student: Student,
    data: examples.Examples,
    pairs: list[tuple[Tensor, Tensor]],
    teacher_head: heads.Head,
    microbatch_size: int,
) -> Callable[[], float]:
    hidden = torch.cat([states.flatten(0, 1) for _, states in pairs]).half().cpu().numpy()
    head = heads.verified(student.model, batches.collate(data, [0], WHERE.device))
    objective = Distillation(head, teacher_head, HiddenStates(hidden, data.scored_offsets()))
    task, tuning = TokenObjective(data, objective), Finetune(microbatch_size=microbatch_size)
    optimizer = optimizers.make_optimizer(student, tuning, LR)
    return lambda: loop.take_step(student, optimizer, task, range(len(data)), tuning)["loss"]


def _stock(
    model: torch.nn.Module,
    pairs: list[tuple[Tensor, Tensor]],
    settings: Compress,
    fp32_adapters: bool,
) -> Callable[[], float]:
    optimizer = stock.make_optimizer(
        stock.compress(model, pairs[0][0], settings, fp32_adapters), LR
    )

    def step() -> float:
        loss = stock.accumulate(model, pairs)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _float(model: torch.nn.Module, pairs: list[tuple[Tensor, Tensor]]) -> Callable[[], float]:
    """The same loss and the gradients of all weights, with no quantizer and no optimizer."""
    model.requires_grad_(True)

    def step() -> float:
        loss = stock.accumulate(model, pairs)
        model.zero_grad()
        return loss

    return step


def timed_step() -> float:
    start = time.perf_counter()
    _steps[0]()
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _reset_peak() -> None:
    gc.collect()
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # Hand back what only the set-up used.
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> int:
    """Since the warm-up: memory allocated on the GPU, or else the process's resident memory."""
    if CUDA:
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=Params().model)
    parser.add_argument("--microbatches", type=int, default=4)
    parser.add_argument("--microbatch-size", type=int, default=2)
    parser.add_argument("--seqlen", type=int, default=128)
    parser.add_argument("--rank", type=int, default=64)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument(
        "--tune-stock-allocator",
        action="store_true",
        help="let the stock loop keep freed memory too, as `finetune` does",
    )
    parser.add_argument("--gradient-checkpointing", action="store_true", help="in ours")
    parser.add_argument("--vocabulary", type=int, help="grow the model's to this many tokens")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument(
        "--apart", action="store_true", help="one after another, if together they exceed the memory"
    )
    options = parser.parse_args()
    checkpoint = pins.fetch(pinning.pin_model("--model", options.model))

    results: dict[str, tuple[list[float], int]] = {}
    with tempfile.TemporaryDirectory() as folder:
        if options.vocabulary:
            checkpoint = _with_vocabulary(checkpoint, options.vocabulary, Path(folder))
        for names in [[name] for name in options.only] if options.apart else [options.only]:
            results |= _take_turns(names, checkpoint, options)

    hardware = torch.cuda.get_device_name() if CUDA else f"{torch.get_num_threads()} CPU threads"
    shape = f"{options.microbatches} microbatches of {options.microbatch_size} × {options.seqlen}"
    print(f"\n{options.model}, {shape} tokens, rank {options.rank}, {hardware}\n")
    print("| Step | Median (range), s | Time ÷ first | Peak memory, GB | Memory ÷ first |")
    print("|---|---|---|---|---|")
    first_seconds, first_peak = results[options.only[0]]
    for name, (seconds, peak) in results.items():
        median = statistics.median(seconds)
        print(
            f"| {CONTENDERS[name]} | {median:.3g} ({min(seconds):.3g} to {max(seconds):.3g}) "
            f"| {median / statistics.median(first_seconds):.2f} "
            f"| {peak / 1e9:.2f} | {peak / first_peak:.2f} |"
        )


def _with_vocabulary(checkpoint: Path, size: int, folder: Path) -> Path:
    model = loading.load(checkpoint)
    model.resize_token_embeddings(size, mean_resizing=False)
    model.save_pretrained(folder)
    tokenization.load_tokenizer(checkpoint).save_pretrained(folder)
    return folder


def _take_turns(
    names: list[str], checkpoint: Path, options: argparse.Namespace
) -> dict[str, tuple[list[float], int]]:
    """Each contender's step times and peak memory."""
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        for name, worker in workers.items():
            print(f"preparing: {CONTENDERS[name]}", flush=True)
            worker.submit(prepare, name, checkpoint, options).result()
        times: dict[str, list[float]] = {name: [] for name in workers}
        for _ in range(options.steps):
            for name, worker in workers.items():
                times[name].append(worker.submit(timed_step).result())
        return {
            name: (times[name], pool.submit(peak_bytes).result()) for name, pool in workers.items()
        }


if __name__ == "__main__":
    failures.run(main)
