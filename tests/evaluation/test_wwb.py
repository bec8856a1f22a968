import importlib.util
import inspect
import json
import sys
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
import tiny
import transformers
from hypothesis import given
from hypothesis import strategies as st
from runs import BEFORE

from stages.core.data.readers import csv_rows
from stages.core.evaluation import answers, wwb, wwb_package
from stages.core.pipeline import pinning, pins
from stages.core.pipeline.settings import Params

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
        project.run("resolve", "references", "score_initial")
        folder = Path("out/initial_scores/openvino")
        metrics = json.loads((folder / "manifest.json").read_text())["metrics"]
        table = [row for _, row in csv_rows.rows(folder / "scores.csv", bool, "")]
        texts = [[row[name] for row in table] for name in ("prompt", "reference", "answer")]
        return metrics, texts

    project.run(*BEFORE, "export_float")
    (ours, our_texts), (theirs, their_texts) = results("builtin"), results("whowhatbench")
    assert our_texts == their_texts and our_texts[1] != our_texts[2]
    assert ours.pop("kl_by_kind") == pytest.approx(theirs.pop("kl_by_kind"), abs=1e-4)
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


class TextEvaluator:
    """A stand-in that checks each call against the signatures recorded from the real package."""

    SIGNATURES = json.loads(Path(__file__).with_name("whowhatbench.json").read_text())

    def __init__(self, **options):
        assert options.keys() <= set(self.SIGNATURES["TextEvaluator"])
        assert set(options["metrics"]) <= set(self.SIGNATURES["metrics"])
        assert ("base_model" in options) != isinstance(options.get("gt_data"), str)
        assert isinstance(options["test_data"], list) and options["use_chat_template"] is True
        self._prompts = options["test_data"]
        self.gt_data = {"answers": [f"gold {prompt}" for prompt in self._prompts]}

    def score(self, *arguments, **options):
        assert len(arguments) == 1 and options.keys() <= set(self.SIGNATURES["score"])
        self.predictions = {"answers": [f"ours {prompt}" for prompt in self._prompts]}
        columns = self.SIGNATURES["score_columns"]
        return {name: [number] * len(self._prompts) for number, name in enumerate(columns)}, None


def test_our_calls_fit_the_packages_signatures(monkeypatch):
    monkeypatch.setitem(sys.modules, "whowhatbench", SimpleNamespace(TextEvaluator=TextEvaluator))
    model, tokenizer = object(), tiny.tokenizer()
    assert wwb_package.answer(model, tokenizer, ["a", "b"], 4) == ["gold a", "gold b"]
    given, scores = wwb_package.score(model, tokenizer, ["a"], 4, Path("r.csv"), Path("encoder"))
    assert given == ["ours a"]
    assert scores == {"similarity": [0], "FDT": [1], "SDT": [2], "FDT norm": [3], "SDT norm": [4]}


@pytest.mark.skipif(not importlib.util.find_spec("whowhatbench"), reason="no whowhatbench")
def test_the_recorded_signatures_are_the_real_packages():
    from whowhatbench import TextEvaluator as Real

    for name, function in {"TextEvaluator": Real.__init__, "score": Real.score}.items():
        assert list(inspect.signature(function).parameters)[1:] == TextEvaluator.SIGNATURES[name]
