"""Calculates what each stage of a default run asks of a GPU and its host, at real sizes.

The real code runs on an emulated GPU, with tensors that have shapes and no values, and its counts
become minutes by assumed rates. OpenVINO's products and most files' sizes come from formulas.
"""

import argparse
import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from transformers import PreTrainedConfig

from benchmarks import counted_work, pipeline, random_models
from benchmarks.counted_work import Costs, total
from stages.core.data import sizes
from stages.core.data.settings import held_out
from stages.core.pipeline import failures, needs, workload
from stages.core.pipeline.settings import Params

# Assumptions for one H100 with 16 cores, at about half of what its maker states: so many of each
# count in a second. A product is one multiplication and one addition.
RATES = {
    **{"products_bf16": 200e12, "products_fp16": 200e12, "products_tf32": 100e12},
    **{"products_fp32": 15e12, "products_fp64": 15e12, "host_products": 16 * 22.5e9},
    **{"read": 2e12, "written": 2e12, "uploaded": 20e9, "downloaded": 20e9},
    **{"launches": 1 / 10e-6, "waits": 1 / 30e-6},
    "disk": 1 / (1 / 1e9 + 1 / 0.5e9),  # written, and then hashed by DVC
}
_START_SECONDS = 10  # of a stage, for its imports
_PROMPT, _OPENING, _TEST_TEXT, _EPOCHS = 32, 128, 10_000, 3
_CHECKED_TOKENS, _SAMPLE_TOKENS = 256, 1024  # that OpenVINO runs for a new export


class Case(NamedTuple):
    """A model's shape, the GPU's memory, and whether `sft` is counted too."""

    shape: str
    gpu_gb: float
    sft: bool = False


CASES = {
    "8B-24": Case("Llama-3.1-8B", 24, sft=True),
    "8B-80": Case("Llama-3.1-8B", 80),
    "30B-80": Case("Qwen3-30B-A3B", 80, sft=True),
    "70B-80": Case("Llama-3.1-70B", 80),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    for shape, gpu_gb, sft in map(CASES.__getitem__, parser.parse_args().only):
        counted = count(random_models.config_of(shape), int(gpu_gb * 1e9), sft)
        for objective, stages in counted:
            print(f"\n{shape} on {gpu_gb} GB, `{objective}`\n\n{table(stages)}\n", flush=True)


def count(config: PreTrainedConfig, cap: int, sft: bool) -> Iterator[tuple[str, dict[str, Costs]]]:
    """Yields each stage's costs with only `model` set, and perhaps with `sft` on long chats."""
    p, suited = Params(), sizes.of(config)
    planned = needs.of(config, config, p, counted_work.WHERE)
    test, validation = held_out(p.data)["test"], held_out(p.data)["validation"]
    train, batch, chat = p.training_need.sequences, p.finetune.batch_size, pipeline.CHAT_TOKENS
    windows, length = suited.calibration // suited.window, suited.answer

    with counted_work.on_gpu(config, cap) as work:

        def mix(share: float) -> Costs:
            rows = math.ceil((share * suited.calibration - sizes.WRITTEN_TOKENS) / suited.window)
            return (
                work.generation(rows, _OPENING, suited.window - _OPENING) if rows > 0 else Costs()
            )

        with work.placed() as placing:
            queues = train, test + validation
            corpus = total(*(work.generation(rows, _PROMPT, length - _PROMPT) for rows in queues))
            mixes = {"distill": mix(1), "sft": mix(sizes.mix_share("auto", shipped=False))}
            answers = work.generation(p.wwb.samples, _PROMPT, length)
            replies = work.generation(test, chat // 4, length)
            teaching = work.passes(train + validation, length)
            kinds, sample = (work.passes(n // 256, 256, True) for n in (_TEST_TEXT, _SAMPLE_TOKENS))
            tests = {
                "distill": work.passes(test, length, True),
                "sft": work.passes(test, chat, True),
            }
        unpacked = total(placing, work.unpacking())
        measuring, rounding = work.rounding(counted_work.sequences(windows, suited.window))
        steps = _EPOCHS * math.ceil(pipeline.CHATS / batch)
        tunings = {
            "distill": lambda: work.tuning(length, train // batch, 2 * validation, in_float=False),
            "sft": lambda: work.tuning(chat, steps, (1 + _EPOCHS) * validation, in_float=True),
        }

        active = workload.Model(config).active

        def in_openvino(tokens: int) -> Costs:
            return Costs(host_products=round(tokens * active))

        def kept(stage: str) -> Costs:
            return Costs(disk=round(planned.stages[stage].disk))

        exporting = total(unpacked, in_openvino(_CHECKED_TOKENS), kept("export@openvino"))
        timed = 2 * (1 + p.speed.runs) * (p.speed.prompt_tokens + p.speed.new_tokens)
        for objective, tune in islice(tunings.items(), 1 + sft):
            predicting, learns = total(tests[objective], kinds), objective == "sft"
            layers, generating = total(placing, (2, sample)), total(answers, (learns, replies))
            scoring = total(
                (2, unpacked), predicting, generating, layers, in_openvino(_SAMPLE_TOKENS)
            )
            stages = {"prepare": total(placing, kept("prepare@openvino"))}
            stages["tokenize"] = total((not learns, total(placing, corpus)))
            stages["calibration"] = total(placing, mixes[objective])
            stages["teacher"] = total((not learns, total(placing, teaching, kept("teacher"))))
            stages["references"] = total((2, placing), predicting, generating, kept("references"))
            if learns:
                stages["tune_float"] = tune()
                stages["export_float"] = total(
                    (2, placing), predicting, replies, kept("references")
                )
            stages |= {"sensitivity": measuring, "compress": rounding}
            stages["score_initial"] = total(exporting, scoring, unpacked, predicting)
            if not learns:  # Its result is taken to be kept, and so is written and scored again.
                stages["finetune"] = total(tune(), kept("finetune@openvino"))
                stages["export"] = exporting
            stages["score"] = total((not learns, scoring), in_openvino(timed))
            yield objective, stages


def seconds(costs: Costs) -> float:
    """Returns the sum of all the times, although a real GPU overlaps some of them."""
    return sum(costs[key] / rate for key, rate in RATES.items())


def table(stages: dict[str, Costs]) -> str:
    lines = [
        "| Stage | Peak on the GPU, GB | TFLOP on the GPU | TFLOP on the host | Decoding steps "
        "| Disk, GB | Minutes |",
        "|---" * 7 + "|",
    ]
    for name, costs in (stages | {"All": total(*stages.values())}).items():
        on_gpu = sum(count for key, count in costs.items() if key.startswith("products_"))
        starts = _START_SECONDS * (len(stages) if name == "All" else 1)
        lines.append(
            f"| {name} | {costs['peak'] / 1e9:.1f} | {2 * on_gpu / 1e12:,.0f} "
            f"| {2 * costs['host_products'] / 1e12:,.1f} | {costs['steps']:,} "
            f"| {costs['disk'] / 1e9:,.1f} | {(starts + seconds(costs)) / 60:,.1f} |"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    failures.run(main)
