"""Rounds, writes and judges a file for each of gguf.types, or writes a marker. It can resume."""

from dataclasses import replace
from typing import Any

from stages.core import params, paths, running
from stages.core.evaluation import gates
from stages.core.formats.gguf import settings, shelf
from stages.core.pipeline import artifacts, curve_files, pins
from stages.core.report import pages, summary

PARAMS = (
    "runtime export.gguf gguf gguf_limit_mb compress.device wwb.batch_size gates "
    "finetune.objective finetune.epochs data.mix"
)
_OF_THE_LIST = ("gguf", "gates.", "finetune.", "data.mix")  # No single file depends on these.


def main() -> None:
    inputs = running.inputs("export_gguf")
    p = params.load()
    artifacts.clear(paths.GGUF)
    if not p.export.gguf:
        artifacts.write_manifest(paths.GGUF, enabled=False)
        artifacts.write_json(paths.GGUF_METRICS, {})
        return

    from stages.core.data import served
    from stages.core.formats.gguf import file, ladder, ollama
    from stages.core.model import devices, loading
    from stages.core.pipeline import gpus
    from stages.core.report import model_card, sizing

    where, scores = gpus.placement(p.runtime), dict[str, Any]()
    rounding = devices.CPU if p.compress.device == "cpu" else where
    shared = {
        key: value for key, value in inputs.values.items() if not key.startswith(_OF_THE_LIST)
    }
    with shelf.opened(replace(inputs, values=shared).fingerprint()) as kept:
        for kind in p.gguf.types:
            made = kept / f"{(name := settings.label(kind))}-{p.gguf_limit_mb}"
            if not (made / artifacts.MANIFEST).exists():
                ladder.make(made, kind, p.gguf_limit_mb, rounding.device, where, p.wwb.batch_size)
            else:
                print(f"{name} is rounded already")
            for target in [f"{name}.gguf"] + [file.FIRST] * (not scores):
                artifacts.share(made / file.FIRST, paths.GGUF / target)
            scores[name] = summary.flattened(artifacts.read_manifest(made))
        inputs.require_unchanged()

    config = loading.load_config(pins.fetch(pins.read(paths.MODEL_PIN))).get_text_config()
    text = ollama.modelfile(served.exported_tokenizer(), served.generation(), config)
    (paths.GGUF / ollama.FILE).write_text(text, encoding="utf-8")
    first = next(iter(scores.values()))
    if (epoch := artifacts.read_manifest(paths.ADAPTER).get("epoch")) is not None:
        first["tuning"] = summary.tuning(*curve_files.within(paths.ADAPTER), epoch)
    recipe = {"finetune.objective": p.finetune.objective, "finetune.epochs": p.finetune.epochs}
    verdict = gates.described(gates.of_gguf(p.gates, scores, recipe | {"data.mix": p.data.mix}))
    first["passed"] = verdict["passed"]
    artifacts.write_json(paths.GGUF_METRICS, scores)
    (paths.GGUF / "ladder.svg").write_text(sizing.ladder_chart(scores), encoding="utf-8")
    content: dict[str, Any] = {"gates": verdict, "ladder": summary.ladder(scores)}
    about = pins.read(paths.MODEL_PIN), {"chat.system": served.chat().system}, "llama.cpp"
    model_card.write(
        paths.GGUF, paths.GGUF_CARD_TEMPLATE, *about, **content, task=summary.task(first, {})
    )
    artifacts.write_manifest(paths.GGUF, enabled=True)
    print(f"\n{pages.verdict_text(verdict)}\n\n{pages.aligned(content['ladder'])}\n")


if __name__ == "__main__":
    running.run(
        main,
        "On a GPU, set compress.device to cpu, which reruns nothing and keeps the finished blocks. "
        "Otherwise lower compress.calibration_samples or data.seqlen.",
    )
