"""What the embedding recipe reads, how it counts, and what it refuses."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import spellings
import tiny
from hypothesis import given
from hypothesis import strategies as st
from tiny_embedding import STAGES

from quantmill import cli
from stages.core import params
from stages.core.embedding import cases, evaluation, retrieval, splitting, triplets
from stages.core.embedding.settings import Data, Params
from stages.core.embedding.triplets import Triplet
from stages.core.pipeline import pins

ROWS = [Triplet('A café, "open"', "NA", "1; 2"), Triplet("Two\nlines", "null", "")]
PAIRS = [
    ("A café, open for a crème brûlée", "NA", 2.5),  # One accent alone fits other code pages too.
    ('He said "no"', "3", 0.0),
    ("a; b", "c", 5.0),
]


def local(file):
    return pins.Pin("local", str(file))


@pytest.mark.parametrize(
    "names", [("sent0", "sent1", "hard_neg"), Triplet._fields, ("anchor", "positive")]
)
def test_triplets_in_every_spelling(tmp_path, names):
    rows = [dict(zip(names, row, strict=False)) for row in ROWS]
    expected = ROWS if len(names) == 3 else [row._replace(negative="") for row in ROWS]
    for file in spellings.files(tmp_path, rows):
        assert list(triplets.read(local(file))) == expected, file


def test_pairs_in_every_spelling_and_with_no_header(tmp_path):
    rows = [{"sentence1": a, "sentence2": b, "score": score} for a, b, score in PAIRS]
    files = list(spellings.files(tmp_path, rows))
    for number, (delimiter, above) in enumerate([(",", ""), ("\t", "A title\n\n"), (";", "")]):
        text = spellings.table(rows, delimiter).partition("\n")[2]
        text = text.replace("2.5", "2,5") if delimiter == ";" else text
        files += spellings.encoded(tmp_path, f"bare{number}.csv", above + text)
    for file in files:
        assert list(triplets.scored_pairs(local(file))) == PAIRS, file


def test_held_out_anchors_stay_put_and_are_not_trained_on():
    rows = [Triplet(f"a{n // 3}", f"p{n}", "") for n in range(60)]
    parts = splitting.split(rows, Data(validation_samples=4), cases.Cases())
    fewer = splitting.split(rows[::-1], Data(validation_samples=4, samples=5), cases.Cases())
    assert parts["validation"] == fewer["validation"] and len(fewer["train"]) == 5
    assert not {row.anchor for row in parts["train"]} & {row.anchor for row in parts["validation"]}


@given(st.integers(0, 2**32 - 1), st.integers(3, 80))
def test_recall_equals_a_count_by_brute_force(seed, size):
    draw = np.random.default_rng(seed)
    queries, gallery = draw.integers(-2, 3, (9, 3)), draw.integers(-2, 3, (size, 3))  # many ties
    targets = [draw.choice(size, draw.integers(1, 3), replace=False).tolist() for _ in queries]
    details = {"ranks": {"text": evaluation.target_ranks(queries, gallery, targets)}}
    scores = evaluation.summary(details, cases.Cases())
    for depth in (1, 10, 50):
        hits = 0
        for query, right in zip(queries, targets, strict=True):
            order = sorted(range(size), key=lambda n: (-query @ gallery[n], n in right))
            hits += bool(set(order[:depth]) & set(right))
        assert scores[f"text_recall_at_{depth}"] == pytest.approx(hits / 9)


def fashioniq(folder):
    shutil.copytree("data/images", folder / "images")
    names = sorted(file.stem for file in (folder / "images").iterdir())
    for part in ("captions", "image_splits"):
        (folder / part).mkdir()
    for category, items in {"dress": names[:4], "shirt": names[4:]}.items():
        rows = [
            {
                "candidate": items[n],
                "target": items[n + 1],
                "captions": ["is red", "", "longer", "x"][: n + 2],
            }
            for n in range(3)
        ]
        (folder / f"captions/cap.{category}.val.json").write_text(json.dumps(rows, indent=4))
        (folder / f"image_splits/split.{category}.val.json").write_text(json.dumps(items, indent=4))


class Scripted:
    """An image is its own axis. A composed query leans to the next, and only its sum far enough."""

    class prompter:
        sees = True

    def texts(self, texts, _):
        return np.zeros((len(texts), 10))

    def images(self, images, texts=None, subject=None):
        names = sorted(file.name for file in Path("data/images").iterdir())
        axes = np.eye(10)[[names.index(image.name) for image in images]]
        if texts is None:
            return axes
        assert subject in ("dress", "shirt")
        return np.array(
            [
                0.4 * np.roll(v, 1) + (0.6 * v if t == "is red" else 0)
                for v, t in zip(axes, texts, strict=True)
            ]
        )


def test_fashioniqs_layout_with_any_number_of_captions(embedding):
    fashioniq(Path("fiq"))
    embedding.set({"evaluate.retrieval": "fiq", "evaluate.pairs": None, "evaluate.triplets": None})
    embedding.run(*STAGES[:2])
    scored = cases.read(Path("out/cases"))
    assert [(search.name, len(search.gallery)) for search in scored.searches] == [
        ("dress", 4),
        ("shirt", 5),
    ]
    assert [len(query.captions) for query in scored.searches[0].queries] == [1, 2, 3]
    details = evaluation.outcomes(Scripted(), scored, 8)
    assert details["ranks"] == {"dress": [2, 1, 1], "shirt": [2, 1, 1]}
    assert evaluation.summary(details, scored)["composed_recall_at_1"] == pytest.approx(2 / 3)


def test_a_manifest_in_every_spelling(embedding):
    blank = {"query": "", "image": "", "target": "", "target_image": ""}
    red, blue = "images/red-circle.png", "images/blue-circle.png"
    rows = [
        blank | {"query": "Où?", "target": "Here"},
        blank | {"query": "Où?", "target": "There"},
        blank | {"target": "NA"},
        blank | {"query": '["blue", "cold"]', "image": red, "target_image": blue},
    ]
    expected = [
        retrieval.Search(
            "text_to_text", False, ["Here", "There", "NA"], [retrieval.Query(["Où?"], None, [0, 1])]
        ),
        retrieval.Search(
            "composed",
            True,
            [f"data/{blue}"],
            [retrieval.Query(["blue", "cold"], f"data/{red}", [0])],
        ),
    ]
    for file in spellings.files(Path("data"), rows):
        assert retrieval.read(str(file), "val")[0] == expected, file


def test_an_edited_image_changes_the_cases(embedding):
    embedding.run(*STAGES[:2])
    before = embedding.read("out/cases/manifest.json")
    shutil.copy("data/images/blue-circle.png", "data/images/red-circle.png")
    embedding.run(*STAGES[:2])
    assert embedding.read("out/cases/manifest.json") != before


@pytest.mark.parametrize(
    ("values", "files", "message"),
    [
        (
            {},
            {"data/images/red-square.png": None},
            r"line 2: the image .*red-square.png is missing",
        ),
        ({}, {"data/images/red-square.png": "text"}, "data/images/red-square.png is broken"),
        ({}, {"data/retrieval.jsonl": '{"query": "a"}'}, "line 1: the row fits no kind"),
        ({}, {"data/retrieval.jsonl": '{"target": "a"}'}, "holds no query"),
        ({"evaluate.retrieval": "data"}, {}, r"no query in captions/cap\.\*\.val\.json"),
        ({}, {"data/pairs.csv": "a,b,1\nc,d,high"}, "line 2: the score, 'high', is no number"),
        ({}, {"data/pairs.csv": "a,b,1\nc,d,1"}, "no two scores that differ"),
        ({}, {"data/test_triplets.csv": "sent0,sent1\na,b"}, "no row with a negative"),
        ({}, {"data/triplets.csv": "a,b,c\nd,e,f"}, "Name the columns sent0"),
        ({}, {"data/triplets.csv": "sent0,sent1\na,"}, "line 2: sent1 is empty"),
        ({}, {"data/triplets.csv": "sent0,sent1\na,b"}, "has 1 distinct rows"),
        ({"data.source": "a.txt"}, {"a.txt": "A line."}, "a.txt has no columns"),
        ({"prompts.text": "One word:"}, {}, "prompts.text .* must hold <text>"),
        ({"lora.target_modules": ["query"]}, {}, "has no query. Use all-linear, or some of down"),
        ({"lora.rnak": 1}, {}, "did you mean lora.rank"),
        ({"gates.min_accuracy": 0.9, "evaluate.triplets": None}, {}, "never measured"),
        ({"evaluate.triplets": "data/triplets.csv"}, {}, "80 rows are left out.*score other cases"),
        ({}, {"data/triplets.csv": "sent0,sent1\na,x\nb,x\nc,x"}, "nothing to tell apart"),
        ({"finetune.sharding": "fsdp"}, {}, "NF4 weights cannot be sharded"),
    ],
)
def test_bad_input_is_refused_before_anything_costly(embedding, values, files, message):
    embedding.set(values)
    for name, text in files.items():
        Path(name).unlink() if text is None else Path(name).write_text(text)
    with pytest.raises(SystemExit, match=message):
        embedding.run(*STAGES[:3])


def test_an_encoder_is_refused(embedding, encoder):
    embedding.set({"model": str(encoder)})
    with pytest.raises(SystemExit, match="bert models cannot be tuned here"):
        embedding.run(*STAGES[:3])


def test_the_shipped_values_are_the_schemas_and_the_presets_go_there_and_back(embedding):
    shutil.copy(tiny.ROOT / "embed/params.yaml", ".")
    shutil.copytree(tiny.ROOT / "embed/presets", "presets")
    assert params.load_as(Params).model_dump(exclude_unset=True) == Params().model_dump()
    cli.main(["use", "e5v"])
    p = params.load_as(Params)
    assert (p.lora.rank, p.lora.alpha, p.lr, p.finetune.batch_size) == (64, 16, 4e-4, 768)
    assert p.data.seqlen == 32
    cli.main(["use", "cpu"])
    assert params.load_as(Params) == Params()
