"""Records the float model's greedy answers to the evaluation prompts."""

from stages.core import params, paths, running
from stages.core.evaluation import answers, wwb_package
from stages.core.pipeline import artifacts, pins

PARAMS = "runtime wwb"


def main() -> None:
    p = params.load()
    artifacts.read_manifest(paths.PREFLIGHT)
    if not p.wwb.samples:
        artifacts.write_manifest(paths.REFERENCES, enabled=False)
        return

    from stages.core.data import served, sizes
    from stages.core.data.readers import prompt_files
    from stages.core.model import generation, original_model
    from stages.core.pipeline import gpus

    checkpoint = pins.fetch(pins.read(paths.MODEL_PIN))
    prompts = prompt_files.read(pins.fetch(pins.read(paths.WWB_PROMPTS_PIN)), p.wwb.samples)
    tokenizer = served.tokenizer()
    model = original_model.load(checkpoint, gpus.placement(p.runtime))
    if (length := p.wwb.max_new_tokens) == "auto":
        length = sizes.of(model.config).answer
    print(f"answering {len(prompts)} prompts, with wwb.max_new_tokens at {length}")
    if p.wwb.engine == "whowhatbench":
        given = wwb_package.answer(model, served.exported_tokenizer(), prompts, length)
    else:
        given = generation.answer(model, tokenizer, prompts, length, p.wwb.batch_size)
    answers.write(paths.REFERENCES / answers.FILE, answers.Answers(prompts, given))
    artifacts.write_manifest(paths.REFERENCES, prompts=len(prompts), max_new_tokens=length)


if __name__ == "__main__":
    running.run(main, "Lower wwb.batch_size or wwb.max_new_tokens.")
