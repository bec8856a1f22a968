"""Inputs that the embedding recipe could misread, leak or tune on in vain."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import datasets
import families
import numpy as np
import pandas
import peft
import pytest
import spellings
import tiny
import tiny_embedding
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_embedding import STAGES, column

from stages.core.embedding import (
    base_models,
    cases,
    columns,
    embedder,
    evaluation,
    openvino_export,
    prompt_tokens,
    retrieval,
    splitting,
    triplets,
)
from stages.core.embedding.cases import Cases
from stages.core.embedding.settings import Data, Export, Prompts
from stages.core.embedding.triplets import Triplet
from stages.core.errors import UserError
from stages.core.model import devices, loading
from stages.core.pipeline import pins

TEXTS = ["It's " + "long " * 20 + "enough", 'She said "no", None {left}', "Two\nlines, 'café'"]


def read(file):
    return list(triplets.read(pins.Pin("local", str(file))))


def test_threads_that_share_an_embedder_get_their_own_vectors(tmp_path):
    checkpoint, folder = tiny_embedding.save(tmp_path / "llava", "llava"), tmp_path / "export"
    prompt_tokens.write_prompter(folder, checkpoint, loading.load_config(checkpoint), Prompts())
    model = base_models.load(checkpoint, "float", devices.CPU)
    openvino_export.write(folder, model, embedder.Prompter(folder), Export())
    shared = embedder.Embedder(folder)

    def embed(number):
        if number % 2:
            return shared.texts([f"Text {number}"])
        return shared.images([Image.new("L", (32, 32), 30 * number)])

    with ThreadPoolExecutor(4) as pool:
        vectors = list(pool.map(embed, list(range(8)) * 25))
    assert np.allclose(vectors, [embed(number) for number in range(8)] * 25, atol=1e-5)


@pytest.mark.parametrize(
    ("suffix", "dtype", "white"),
    [
        ("png", "<u2", 65535),
        ("tiff", ">u2", 65535),
        ("pgm", "<i4", 65535),
        ("tiff", "<i4", 255),
        ("tiff", "<f4", 1),
    ],
)
def test_deep_grey_is_the_picture_that_it_is_in_8_bits(tmp_path, suffix, dtype, white):
    levels = np.arange(256).reshape(16, 16)
    Image.fromarray((levels * white / 255).astype(dtype)).save(file := tmp_path / f"a.{suffix}")
    assert np.array_equal(embedder.as_rgb(file), np.dstack([levels] * 3))


def test_deep_grey_may_be_transparent_and_must_have_a_white(tmp_path):
    Image.fromarray(np.array([[0, 257]], "<u2")).save(tmp_path / "a.png", transparency=0)
    assert np.array(embedder.as_rgb(tmp_path / "a.png"))[0, :, 0].tolist() == [255, 1]
    Image.fromarray(np.array([[-1000, 40]], "<f4")).save(tmp_path / "a.tiff")
    with pytest.raises(UserError, match="save it with 8 or 16 bits"):
        cases.require_readable([str(tmp_path / "a.tiff")])


@pytest.mark.parametrize("items", [TEXTS, [{"id": 7, "text": text} for text in TEXTS]])
def test_a_list_in_a_cell_as_libraries_save_it(tmp_path, monkeypatch, items):
    monkeypatch.chdir(tmp_path)
    row = {"query": "q", "pos": items[:2], "neg": items, "target": items}
    table = datasets.Dataset.from_list([row])
    table.to_csv("datasets.csv")
    table.to_parquet("datasets.parquet")
    table.to_json("datasets.jsonl")
    pandas.DataFrame([row]).to_csv("pandas.csv")
    pandas.read_parquet("datasets.parquet").to_excel("pandas.xlsx")
    for file in list(Path().iterdir()):
        assert read(file) == [("q", good, bad) for good in TEXTS[:2] for bad in TEXTS], file
        (search,), _ = retrieval.read(str(file), "val")
        assert (search.gallery, search.queries[0].targets) == (TEXTS, [0, 1, 2]), file


def test_what_is_a_list_and_what_only_looks_like_one():
    for listed in (tuple(TEXTS), list(np.array(TEXTS)), np.array([None, *TEXTS]), {"text": TEXTS}):
        assert columns.texts(listed if isinstance(listed, dict) else str(listed), "") == TEXTS
    for text in ("[1, 2]", "[citation needed]", '["No"] he said', '("No")', '[{"a": 1} ]'):
        assert columns.texts(text, "") == [text]
    with pytest.raises(UserError, match="not a whole one"):
        columns.texts(str(np.array(["a"] * 2000)), "")
    with pytest.raises(UserError, match="anchor holds a list of 3 texts"):
        columns.text([{"text": text} for text in TEXTS], "anchor", "")


def test_a_query_does_not_find_itself(tmp_path):
    pairs = [(f"{n} {first}", f"{n} {second}") for n in range(4) for first, second in ("ab", "ba")]
    tiny.write_jsonl(file := tmp_path / "a.jsonl", [{"query": q, "target": t} for q, t in pairs])
    by_number = SimpleNamespace(
        prompter=SimpleNamespace(sees=False),
        texts=lambda texts, _: np.eye(4)[[int(text[0]) for text in texts]],
        images=lambda _: np.zeros((0, 4)),
    )
    details = evaluation.outcomes(by_number, Cases(searches=retrieval.read(str(file), "")[0]), 8)
    assert details["ranks"] == {"text_to_text": [1] * 8}


@pytest.mark.parametrize(
    ("name", "yes", "no"), [("relevance", 2, 0), ("score", "0,5", -1), ("Label", True, False)]
)
def test_an_answer_that_is_not_relevant_is_not_right(tmp_path, name, yes, no):
    graded = [("q", "wrong", no), ("q", "right", yes), ("unanswered", "other", no)]
    rows = [{"query": query, "target": target, name: str(grade)} for query, target, grade in graded]
    for file in spellings.files(tmp_path, rows):
        (search,), _ = retrieval.read(str(file), "val")
        assert search.gallery == ["wrong", "right", "other"], file
        assert search.queries == [retrieval.Query(["q"], None, [1])], file


def test_a_positive_that_is_not_relevant_is_not_tuned_on(tmp_path):
    (file := tmp_path / "a.csv").write_text("anchor,positive,relevance\na,b,0\na,c,1")
    assert read(file) == [("a", "c", "")]
    file.write_text("anchor,positive,label\na,b,0")
    with pytest.raises(UserError, match="label is 0"):
        read(file)


def test_scored_cases_are_not_tuned_on(embedding):
    def tokens():
        embedding.run(*STAGES[:3])
        return {file.name: file.read_bytes() for file in Path("out/tokens").glob("*.npy")}

    clean, scored = tokens(), read("data/test_triplets.csv")
    leaks = [
        *scored[:4],
        *((anchor.upper(), positive, "") for anchor, positive, _ in scored[4:8]),
        *((positive, anchor, "Another.") for anchor, positive, _ in scored[8:12]),
        *((anchor.replace(" ", "  "), "Another.", "") for anchor, *_ in scored[12:]),
        ("A man cuts up an onion.", "A man is slicing an onion.", ""),
        ("The tap drips all night.", "Replace the worn washer inside the faucet.", ""),
    ]
    tiny.write_jsonl("more.jsonl", [Triplet(*row)._asdict() for row in leaks])
    embedding.set({"data.source": ["data/triplets.csv", "more.jsonl"]})
    assert clean and tokens() == clean


def test_a_folders_test_file_is_not_tuned_on(tmp_path):
    for name in ("triplets", "test_triplets"):
        (tmp_path / f"{name}.csv").write_text(f"anchor,positive\n{name},b")
    assert read(tmp_path) == [("triplets", "b", "")]


def test_every_class_is_taught_and_validation_has_several():
    rows = [Triplet(f"class {n // 20}", f"item {n}", "") for n in range(400)]
    scored = Cases(triplets=[Triplet(f"class {n}", "new", "other") for n in range(20)])
    parts = splitting.split(rows, Data(), scored)
    assert len({row.anchor for row in parts["validation"]}) > 5
    assert len({row.anchor for row in parts["train"]}) == 20
    assert sorted(parts["train"] + parts["validation"]) == sorted(rows)


@pytest.mark.parametrize(
    "rows",
    [
        [Triplet(f"a{n // 20}", f"p{n // 20}", f"n{n}") for n in range(400)],
        [Triplet(f"a{n // 8}", f"p{n}", "") for n in range(400)],
        [Triplet(f"a{n}", "usual" if n > 3 else "rare", "") for n in range(400)],
    ],
)
def test_validation_rows_are_never_all_alike(rows):
    parts = splitting.split(rows, Data(validation_samples=4), Cases())
    anchors, positives, _ = map(set, zip(*parts["validation"], strict=True))
    assert len(anchors) == 4 and len(positives) > 1 and len(parts["train"]) >= 320
    assert anchors.isdisjoint(row.anchor for row in parts["train"])


def test_a_pair_that_is_listed_both_ways_is_not_in_both_parts():
    rows = [Triplet(f"{a}{n}", f"{b}{n}", "") for n in range(50) for a, b in ("ab", "ba")]
    parts = splitting.split(rows, Data(), Cases())
    train, validation = ({row.anchor[1:] for row in part} for part in parts.values())
    assert train and train.isdisjoint(validation)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_text"])
def test_a_model_that_would_not_export_is_refused_before_tuning(embedding, tmp_path, family):
    embedding.set({"model": str(families.save(tmp_path / family, family))})
    with pytest.raises(SystemExit, match=r"does not convert to OpenVINO .* Set `model`"):
        embedding.run(*STAGES[:3])


@pytest.mark.parametrize(
    ("kind", "more"),
    [("bloom", {}), ("opt", {"ffn_dim": 128, "word_embed_proj_dim": 32}), ("qwen3", {})],
)
def test_a_bare_model_without_a_head_is_tuned_and_exported(embedding, tmp_path, kind, more):
    folder = tmp_path / kind
    tiny.model(kind, tie_word_embeddings=False, **more).base_model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    embedding.set({"model": str(folder), "data.samples": 32})
    embedding.run(*STAGES)
    metrics = json.loads(embedding.read("metrics/eval.json"))
    assert metrics["spearman"] == pytest.approx(metrics["torch"]["spearman"], abs=0.1)
    assert len(set(column("validation", "loss"))) > 1
    opened = peft.PeftModel.from_pretrained(
        transformers.AutoModel.from_pretrained(folder), "out/adapter"
    )
    stored = load_file("out/adapter/adapter_model.safetensors")
    assert (
        stored.keys() == peft.get_peft_model_state_dict(opened, save_embedding_layers=False).keys()
    )


def test_a_model_that_lacks_more_than_its_head_is_incomplete(tmp_path):
    weights = load_file(file := tiny.save(tmp_path, "qwen3") / "model.safetensors")
    del weights["lm_head.weight"], weights["model.norm.weight"]
    save_file(weights, file)
    with pytest.raises(UserError, match=r"lacks 1 weights, such as norm\.weight"):
        base_models.load(tmp_path, "float", devices.CPU)
