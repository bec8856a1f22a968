import importlib.util
import json
from pathlib import Path
from statistics import fmean

import pytest
import tiny
import transformers
from hypothesis import given
from hypothesis import strategies as st

from stages.core import answers, pinning, pins, tables, wwb
from stages.core.schema import Params

RECORDED = tiny.ROOT.parent / "shared/data/wwb"


@pytest.mark.skipif(not RECORDED.exists(), reason="no scores recorded from whowhatbench")
def test_builtin_reproduces_the_scores_of_whowhatbench(monkeypatch):
    monkeypatch.chdir(tiny.ROOT)
    encoder, model = (
        pins.fetch(pinning.pin_model("", name))
        for name in (Params().wwb.similarity_model, Params().model)
    )
    references, given = (answers.read(RECORDED / f"{n}.csv") for n in ("reference", "target"))
    # The recorded token counts are this class's. It does not split off digits before merging, as
    # the model's tokenizer.json does, which moves SDT by a token or two in three answers.
    tokenizer = transformers.GPT2Tokenizer.from_pretrained(model)
    scores = wwb.score(encoder, tokenizer, references.answers, given.answers)

    expected = json.loads((RECORDED / "scores.json").read_text())
    assert scores.keys() == expected["overall"].keys()
    for measure, values in scores.items():
        assert values == pytest.approx(expected["per_prompt"][measure], abs=1e-4)
        assert fmean(values) == pytest.approx(expected["overall"][measure], abs=1e-4)


@pytest.mark.skipif(not importlib.util.find_spec("whowhatbench"), reason="no whowhatbench")
def test_the_real_package_and_builtin_agree_on_a_whole_run(project):
    def results(engine):
        project.set({"wwb.engine": engine})
        project.run("resolve", "references", "evaluate_initial")
        folder = Path("out/initial_evaluation")
        metrics = json.loads((folder / "manifest.json").read_text())["metrics"]
        table = [row for _, row in tables.rows(folder / "scores.csv", bool, "")]
        texts = [[row[name] for row in table] for name in ("prompt", "reference", "answer")]
        return metrics, texts

    project.run("resolve", "preflight", "corpus", "tokenize", "rotate", "compress")
    project.run("export_initial")
    (ours, our_texts), (theirs, their_texts) = results("builtin"), results("whowhatbench")
    assert our_texts == their_texts and our_texts[1] != our_texts[2]
    assert ours == pytest.approx(theirs, abs=1e-4)


class Letters:
    def encode(self, text):
        return list(text.encode())


def test_divergence_on_worked_examples():
    references, given = ["abcd", "abcd", "abcd", "", ""], ["abcd", "abxdy", "", "xy", ""]
    assert wwb.divergence(Letters(), references, given) == {
        "FDT": [4, 2, 0, 0, 0],
        "SDT": [0, 2, 4, 2, 0],
        "FDT norm": [4 / 2.4, 2 / 2.4, 0, 0, 0],
        "SDT norm": [0, 0.4, 1, 1, 0],
    }


CELLS = st.sampled_from(["", "NA", "None"]) | st.text('a,"\n\r é\u2028')


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1))
def test_the_csv_keeps_any_text(tmp_path_factory, pairs):
    path = tmp_path_factory.getbasetemp() / "answers.csv"
    table = answers.Answers(*map(list, zip(*pairs, strict=True)))
    answers.write(path, table)
    assert answers.read(path) == table
    assert path.read_bytes().startswith(b",prompts,answers,language,prompt_length_type")
