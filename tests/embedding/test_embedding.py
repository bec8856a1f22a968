"""The embedding recipe: its gradient, its ranks, and whole runs."""

import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import loopback
import numpy as np
import openvino
import peft
import pytest
import tiny
import tiny_embedding
import torch
import transformers
from runs import crash
from safetensors.torch import load_file
from tiny_embedding import STAGES, column

from benchmarks import photographs
from stages.core.data import examples
from stages.core.embedding import base_models, embedder, openvino_export, prompt_tokens, triplets
from stages.core.embedding.base_models import TorchEmbedder
from stages.core.embedding.infonce import InfoNCE
from stages.core.embedding.settings import Data, Export, Lora, Prompts
from stages.core.model import devices, forward, loading
from stages.core.model.ranks import ALONE
from stages.core.pipeline import failures, pins
from stages.core.train import loop
from stages.core.train.trainable import peft_lora

SENTENCES = examples.join(
    prompt_tokens.example(row.tokens.tolist()) for row in tiny.random_examples(range(5, 19))
)
# One row lacks a negative, two share an anchor, and one's negative is another's positive.
ROWS = np.array([[0, 1, 2], [3, 4, -1], [5, 6, 7], [5, 8, 9], [10, 11, 1], [12, 13, 0]])
TASK = InfoNCE(SENTENCES, ROWS, temperature=0.05, batch_size=6)


def learner(dropout=0.0):
    model = tiny.model()
    base_models.with_adapters(model, Lora(rank=4, dropout=dropout))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.05)
    return peft_lora.of_adapters(model, devices.CPU, ALONE)


def gradient(student):
    tuned = [weight for group in student.parameter_groups(1, 1) for weight in group["params"]]
    return torch.cat([weight.grad.flatten() for weight in tuned])


def plain_loss(model):
    """A sentence at a time, with no padding."""
    tokens = (torch.tensor(row.tokens)[None].long() for row in SENTENCES)
    vectors = [model.model(ids).last_hidden_state[0, -1] for ids in tokens]
    total = 0
    for anchor, positive, _ in ROWS:
        false_negatives = {anchor, *(row[1] for row in ROWS if row[0] == anchor)}
        others = sorted(set(ROWS[:, 1:].flatten()) - false_negatives - {-1})
        cosines = [
            torch.cosine_similarity(vectors[anchor], vectors[n], 0) for n in [positive, *others]
        ]
        total = total - (torch.stack(cosines) / 0.05).log_softmax(0)[0]
    return total / len(ROWS)


@pytest.mark.parametrize(
    ("size", "checkpointing"), [(99, False), (4, False), (1, False), (4, True)]
)
def test_gradient_caching_gives_the_gradient_of_one_large_batch(size, checkpointing):
    plain, student = learner(), learner()
    expected = plain_loss(plain.model)
    expected.backward()
    plain.backpropagate()
    if checkpointing:
        student.enable_gradient_checkpointing()
    loss = loop.accumulate(student, TASK, range(6), size)
    assert float(loss) == pytest.approx(expected.item(), rel=1e-5)
    assert TASK.scores(student.model, size, ALONE)["loss"] == pytest.approx(float(loss), rel=1e-5)
    assert (gradient(student) - gradient(plain)).norm() < 1e-4 * gradient(plain).norm()


def test_both_passes_drop_the_same_inputs_and_validation_none(monkeypatch):
    student, seen, real = learner(dropout=0.5), [], forward.hidden_states
    monkeypatch.setattr(forward, "hidden_states", lambda *a: seen.append(real(*a)) or seen[-1])
    loop.accumulate(student, TASK, range(6), 7)
    replace(TASK, batch_size=6).scores(student.model, 7, ALONE)
    first, _, second, _, validated, _ = seen
    assert torch.allclose(first, second, atol=1e-6) and not torch.allclose(
        first, validated, atol=0.01
    )


def result():
    curves = column("loss", "loss") + column("loss", "grad_norm") + column("validation", "loss")
    adapter = load_file("out/adapter/adapter_model.safetensors")
    shutil.rmtree("out/adapter")
    return curves, torch.cat([adapter[name].flatten() for name in sorted(adapter)])


@pytest.mark.parametrize(
    ("base", "sharding", "size"), [("nf4", "ddp", 5), ("float", "ddp", 99), ("float", "fsdp", 5)]
)
def test_two_ranks_give_the_gradient_of_one_large_batch(embedding, base, sharding, size):
    """The last step has one triplet, so that a rank has no anchor."""
    embedding.set({"lora.base": base, "lora.dropout": 0, "data.samples": 15, "lr": 1e-3})
    embedding.set({"finetune.batch_size": 7, "finetune.sharding": sharding})
    embedding.run(*STAGES[:3], "embed.finetune")
    curves, adapter = result()
    embedding.set({"finetune.microbatch_size": size})
    assert loopback.run("embed.finetune") is None
    other_curves, other_adapter = result()
    assert other_curves == pytest.approx(curves, rel=1e-3, abs=1e-5)
    assert (other_adapter - adapter).norm() < 2e-3 * adapter.norm()


def test_a_stopped_run_ends_as_an_unbroken_one(embedding, steps):
    embedding.set({"finetune.microbatch_size": 20, "lora.dropout": 0.1})
    embedding.run(*STAGES[:3], "embed.finetune")
    curves, adapter = result()
    steps.taken, steps.before = 0, {4: crash}
    with pytest.raises(SystemExit, match="crash"):
        embedding.run("embed.finetune")
    embedding.run("embed.finetune")
    other_curves, other_adapter = result()
    assert steps.taken == 5 and other_curves == curves and torch.equal(other_adapter, adapter)


@pytest.mark.parametrize(
    ("kind", "base", "weights"),
    [
        ("llava", "nf4", "int8"),
        ("smolvlm", "nf4", "int8"),
        ("qwen3", "float", "int4"),
        ("gpt2", "nf4", "int8"),
    ],
)
def test_a_model_goes_through_the_whole_pipeline(embedding, tmp_path, kind, base, weights):
    checkpoint, sees = tiny_embedding.save(tmp_path / kind, kind), kind in ("llava", "smolvlm")
    embedding.set({"model": str(checkpoint), "lora.base": base, "export.weights": weights})
    embedding.set({"finetune.epochs": 2, "finetune.gradient_checkpointing": True})
    # A random model learns nothing of meaning, but it can learn to avoid one word.
    rows = [f"Item {n}.,Thing {n}.,Not item {n}." for n in range(80)]
    Path("data/triplets.csv").write_text("\n".join(["sent0,sent1,hard_neg", *rows]))
    embedding.run(*STAGES)

    metrics = json.loads(embedding.read("metrics/eval.json"))
    kinds = ["text_to_text", *(["text_to_image", "composed"] * sees)]
    keys = {"spearman", "accuracy", *(f"{n}_recall_at_{k}" for n in kinds for k in (1, 10, 50))}
    assert metrics["initial"].keys() == metrics["torch"].keys() == keys < metrics.keys()
    assert (
        column("validation", "step") == [0, 3, 4, 6, 8]
        and len(column("validation", "spearman")) == 5
    )
    assert min(column("validation", "loss")) < column("validation", "loss")[0]
    assert f"{metrics['spearman']:.3f}" in embedding.read("out/report.html").decode()

    names = load_file("out/adapter/adapter_model.safetensors")
    assert names and not any(re.search("vision|connector|projector|head", name) for name in names)
    loader = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    opened = peft.PeftModel.from_pretrained(loader.from_pretrained(checkpoint), "out/adapter")
    assert all(weight.any() for name, weight in opened.named_parameters() if "lora_B" in name)

    for file in (*Path("out/tuned_model").iterdir(), *Path("out/adapter").iterdir()):
        for local in (tmp_path, tiny.ROOT, sys.prefix):
            assert str(local).encode() not in file.read_bytes(), file

    scope = {}
    exec(re.search(r"```python\n(.*?)```", Path("out/model/README.md").read_text(), re.S)[1], scope)
    model = base_models.tuned(checkpoint, Path("out/adapter"), devices.CPU)
    twin = TorchEmbedder(model, prompt_tokens.read_prompter(Path("out/prompter")))
    least = 0.995 if weights == "int8" else 0.8
    assert (scope["texts"] * twin.texts(["A red circle.", "A blue square."])).sum(1).min() > least
    if sees:
        pictures = ["data/images/red-circle.png", "data/images/blue-square.png"]
        ours, theirs = (
            side.images(pictures, ["<image> a", "b"]) for side in (scope["embedder"], twin)
        )
        assert (ours * theirs).sum(1).min() > least
        # Of two equal captions, only one can find its own picture first.
        rows = photographs.table(dict.fromkeys(map(Path, pictures), "A shape.")).splitlines()[2:]
        assert [row.split(" | ")[1:3] for row in rows] == [["0.50", "1.00"]] * 3
    graph = openvino.Core().read_model(f"out/model/{embedder.LANGUAGE}")
    types = {op.get_element_type() for op in graph.get_ops() if op.get_type_name() == "Constant"}
    assert (openvino.Type.u4 in types) == (weights == "int4")

    run, features = openvino.compile_model(graph, "CPU", embedder.EXACT), np.zeros((1, 64), "f")
    tokens = np.array([[5, 6, 7, 0, 0], [0, 0, 5, 6, 7], [0, 5, 6, 7, 0]])
    padded = run([tokens, (tokens > 0).astype(int), features])[0]
    assert np.allclose(padded, run([tokens[:1, :3], np.ones((1, 3), int), features])[0], atol=1e-4)


def test_only_tuning_cuts_a_sentence_and_never_its_prompt(embedding):
    embedding.set({"data.seqlen": 3})
    embedding.run(*STAGES[:3])
    prompter = prompt_tokens.read_prompter(Path("out/prompter"))
    prompt = "<s>user\n{}\nSummary above sentence in one word:</s>\n<s>assistant\n"
    decode = prompter.tokenizer.decode
    assert decode(prompter.text("What is the</s> rest?")) == prompt.format("What is the rest?")
    rows = triplets.read(pins.read(Path("out/pins/data.json")))
    starts = {prompt.format(prompter.plain(text, 3)) for row in rows for text in row}
    assert {decode(row.tokens) for row in examples.read(Path("out/tokens"), "train")} <= starts
    assert max(map(len, starts)) < len(prompt) + 25


def test_texts_beyond_the_context_are_refused_before_tuning(embedding):
    embedding.set({"data.seqlen": Data().seqlen})
    for name, row in (("triplets", "{},Yes.,No.\n"), ("pairs", "{}More.,Yes.,1\n")):
        with Path(f"data/{name}.csv").open("a") as file:
            file.write(row.format("A long text. " * 99))
    with pytest.raises(SystemExit, match=r"'A long text.*takes 256.*set data\.seqlen"):
        embedding.run(*STAGES[:3])
    embedding.set({"data.seqlen": 128})
    with pytest.raises(SystemExit, match=r"`evaluate` names.*'A long text.*takes 256\. Split"):
        embedding.run(*STAGES[:4])


def test_a_weight_that_is_no_number_is_named_before_tuning(embedding, tmp_path):
    damaged = tiny.model()
    damaged.model.layers[1].mlp.up_proj.weight[0, 0] = torch.nan
    damaged.save_pretrained(tiny.save(tmp_path / "damaged"))
    embedding.set({"model": str(tmp_path / "damaged")})
    with pytest.raises(SystemExit, match=r"1\.mlp\.up_proj\.weight .*holds NaN"):
        embedding.run(*STAGES[:3])


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1] * 8, "long_factor": [4] * 8}


@pytest.mark.parametrize(
    ("kind", "more", "context"),
    [
        ("mistral", {"sliding_window": 64}, 256),  # Every layer has a window,
        ("gemma2", {}, 256),  # or every other one.
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 200}, 200),
    ],
)
def test_an_export_embeds_whole_texts_up_to_the_context(tmp_path, monkeypatch, kind, more, context):
    checkpoint, folder = tiny.save(tmp_path / kind, kind, **more), tmp_path / "export"
    prompt_tokens.write_prompter(folder, checkpoint, loading.load_config(checkpoint), Prompts())
    model, prompter = tiny.model(kind, **more), embedder.Prompter(folder)
    openvino_export.write(folder, model, prompter, Export())
    monkeypatch.setattr(embedder, "_TOKENS_AT_ONCE", 300)
    exported, room = embedder.Embedder(folder), context - len(prompter.text(""))

    texts = ["~" * room, "A kite.", "~" * (room - 1) + "^"]
    vectors = exported.texts(texts)
    assert len(prompter.text(texts[0])) == context and not np.allclose(vectors[0], vectors[2])
    for text, vector in zip(texts, vectors, strict=True):
        hidden = model.model(torch.tensor([prompter.text(text)])).last_hidden_state[0, -1]
        assert torch.cosine_similarity(hidden, torch.from_numpy(vector), 0) > 0.995
    with pytest.raises(ValueError, match=f"has {context + 1} tokens.*takes {context}"):
        exported.texts(["~" * (room + 1)])
    with pytest.raises(TypeError, match="pass a list"):
        exported.texts("A kite.")


def test_a_full_disk_is_named(tmp_path, checkpoint):
    prompt_tokens.write_prompter(tmp_path, checkpoint, loading.load_config(checkpoint), Prompts())
    (tmp_path / embedder.LANGUAGE).with_suffix(".bin").symlink_to("/dev/full")
    model, prompter = tiny.model(), embedder.Prompter(tmp_path)
    with pytest.raises(SystemExit, match="the disk is full"):
        failures.run(lambda: openvino_export.write(tmp_path, model, prompter, Export()))


@pytest.mark.gpu
def test_a_run_in_nf4_on_a_gpu(embedding, tmp_path):
    embedding.set(
        {"model": str(tiny_embedding.save(tmp_path / "m", "llava")), "runtime.device": "cuda"}
    )
    embedding.run(*STAGES)
    assert min(column("validation", "loss")) < column("validation", "loss")[0]
