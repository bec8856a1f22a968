"""The report, the model card, the speed file and the extras, from one run of a tiny model."""

import json
import re
import shutil
import sys
from functools import partial
from html.parser import HTMLParser
from importlib import metadata
from pathlib import Path

import pytest
import tiny
import torch
import transformers
import yaml
from huggingface_hub import ModelCard
from runs import STAGES
from scipy import stats

from stages.core import paths
from stages.core.evaluation import answers, intervals, layer_error
from stages.core.formats.openvino import runtime
from stages.core.pipeline import artifacts, pins, provenance
from stages.core.quant.rotation import fusion, residual_roles
from stages.core.report import model_card

MARKUP = ["<script>alert(1)</script> & </td>", '<img src=x onerror="f()">', "{{ 7 * 7 }} <!-- *a*"]
TASK = """
task: sums
dataset_path: json
dataset_kwargs: {data_files: {test: sums.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{question}}"
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}]
"""
FOLDERS = {
    "openvino": "out/model",
    "gguf": "out/gguf",
    "gguf-Q8_0": "out/gguf",
    "compressed-tensors": "out/compressed_tensors",
}
ITEMS = [
    {"question": f"What is {n} and {n}?", "choices": [f"{n + n}", "blue", "a cat"], "answer": n % 3}
    for n in range(12)
]


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(file).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def wandb_records(file):
    from wandb.proto.wandb_internal_pb2 import Record

    # Each record has a 7-byte header, and is cut at the ends of 32 kB blocks.
    content, at, whole = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        at += left if (left := -at % 32768) < 7 else 0
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        whole, at = whole + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def logged(folder, kind):
    records = [r for file in folder.glob("*.wandb") for r in wandb_records(file)]
    rows = [r.history.item if kind == "history" else r.summary.update for r in records]
    return [{i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in r} for r in rows]


def test_a_run_ends_with_all_that_shipping_needs(project, tmp_path, checkpoint, capsys):
    base = shutil.copytree(checkpoint, tmp_path / "base")
    (base / "README.md").write_text("---\nlicense: mit\n---\nA model.")
    (base / "LICENSE").write_text("The terms.")
    (base / "licensed_customers.csv").write_text("name")
    Path("prompts.txt").write_text("\n".join(MARKUP))
    Path("tasks").mkdir()
    Path("tasks/sums.yaml").write_text(TASK)
    tiny.write_jsonl("tasks/sums.jsonl", ITEMS)
    project.set({"model": str(base), "wwb.prompts": "prompts.txt", "speed.enabled": True})
    project.set({"lm_eval.tasks": "sums", "lm_eval.folder": "tasks", "speed.prompt_tokens": 999})
    project.set({"export.formats": list(FOLDERS), "data.test_samples": 10})
    project.set({"wandb.project": "tests", "wandb.offline": True})
    project.run(*STAGES)
    metrics = json.loads(project.read("metrics/eval.json"))
    kls = [f"{one['kl']:.4f}" for one in (metrics["baseline"], metrics["initial"], metrics)]
    printed = capsys.readouterr().out
    scores = re.search(rf"KL divergence +0.0000 +{' +'.join(kls)}\n", printed)
    verdict = "PASSED: every gate holds." if metrics["passed"] else "FAILED: "
    assert printed.index(verdict) < scores.start()

    page = Page("out/report.html")
    assert all(text in page.text for text in [*MARKUP, *kls, "Each layer's own error"])
    assert page.text.index(verdict) < page.text.index("As openvino, the model takes")
    tags = [tag for tag, _ in page.tags]
    assert tags.count("svg") == 5 and "mark" in tags and not {"script", "img", "link"} & set(tags)
    links = [v for _, given in page.tags for k, v in given.items() if k.endswith(("href", "src"))]
    assert all(link.startswith("#") for link in links)
    details = json.loads(project.read("out/scores/openvino/details.json"))
    for key in ("kl", "loss"):
        assert sum(details[key]) / len(details[key]) == pytest.approx(metrics[key], abs=1e-5)
    gain = re.search(r"Tuning lowered the KL divergence by ([\d.]+), which is more", printed)
    assert float(gain[1]) == pytest.approx(metrics["initial"]["kl"] - metrics["kl"], rel=0.06)

    card = ModelCard.load("out/model/README.md")
    assert card.data.license == "mit" and project.read("out/model/LICENSE") == b"The terms."
    assert json.loads(project.read("out/pins/model.json"))["version"] in card.text
    assert f"| KL divergence | 0.0000 | {' | '.join(kls)} |" in card.text
    lead = card.text.strip().split("\n\n")
    assert lead[1].startswith("| Task |") and lead[2].startswith(f"**{verdict}")
    snippet, recipe = re.findall(r"```\w+\n(.*?)```", card.text, re.DOTALL)
    assert yaml.safe_load(recipe)["lr"] == tiny.SMALL_RUN["lr"] and "seed" not in recipe
    assert (
        f"Quantmill {provenance.VERSION} " in card.text
        and f"torch {metadata.version('torch')}" in card.text
    )
    assert "matplotlib" not in card.text and "tokens a second" in card.text
    exec(snippet.replace("print(", "len("))

    # The verdict's record holds the parameters as params.yaml does, which is in git beside it.
    published = [*set(Path("metrics").iterdir()) - {paths.VERDICT}, Path("out/report.html")]
    for folder in map(Path, set(FOLDERS.values())):
        assert ModelCard.load(folder / "README.md").data.license == "mit"
        assert [file.name for file in folder.glob("[Ll][Ii]*")] == ["LICENSE"]
        published += folder.iterdir()
    assert [file for file in published if str(tmp_path.parent).encode() in file.read_bytes()] == []
    assert project.read("out/replies.csv").decode("utf-8-sig").split() == ["row,asked,expected"]
    assert not list(Path("out").rglob("answers.csv"))

    speed = json.loads(project.read("metrics/speed.json"))
    for one in (speed, speed["original"]):
        assert one["tokens_per_second"] > 0 and one["time_to_first_token_ms"] > 0
    assert not speed.keys() & metrics.keys() - {"original"}

    tasks = json.loads(project.read("metrics/lm_eval.json"))
    assert tasks["sums"]["acc"] == pytest.approx(accuracy_by_hand(in_openvino()), abs=1e-5)

    in_torch = artifacts.read_manifest(Path("out/lm_eval/compressed-tensors"))["metrics"]
    assert in_torch["sums"]["acc"] == pytest.approx(accuracy_by_hand(in_transformers()), abs=1e-5)
    assert_each_card_is_its_own(metrics["formats"], page.text, printed)

    training, *_, concluding = sorted(Path("logs/wandb").glob("offline-run-*"))
    assert training.name.rpartition("-")[2] == concluding.name.rpartition("-")[2]
    steps = [row["step"] for row in logged(training, "history") if "train/loss" in row]
    assert steps == list(range(1, 7))
    assert metrics["kl"] in [row.get("kl") for row in logged(concluding, "summary")]

    before = project.read("out/report.html")
    project.run("evaluate")
    assert project.read("out/report.html") == before

    Path("tasks/sums.jsonl").unlink()
    with pytest.raises(SystemExit, match=r"lm_eval\.tasks cannot be loaded.*sums\.jsonl"):
        project.run("resolve", "preflight")


def assert_each_card_is_its_own(formats, page, printed):
    assert list(formats) == list(FOLDERS)
    assert [scores["head_bits"] for scores in formats.values()] == [8.25, 8.5, 8.5, 16]
    for text in (page, printed):
        assert "about openvino, the first of export.formats" in text
        assert all(f"{scores['kl']:.4f}" in text for scores in formats.values())
    for name, folder in FOLDERS.items():
        card, scores = Path(folder, "README.md").read_text(), formats[name]
        assert f"{scores['kl']:.4f} |" in card and f"{scores['similarity']:.3f} ± " in card
        assert "| sums, acc |" in card
        recipe = yaml.safe_load(re.search(r"```yaml\n(.*?)```", card, re.DOTALL)[1])
        assert recipe.get("export.formats", ["openvino"]) == [
            n for n in FOLDERS if FOLDERS[n] == folder
        ]
        assert ("compress.group_size" in recipe) == (folder != "out/gguf")
        only_of_openvino = re.search(r"(?i)openvino|genai|export\.device|KV cache|runtime", card)
        assert bool(only_of_openvino) == (name == "openvino")


def in_openvino():
    return partial(runtime.logits, runtime.compiled(Path("out/model"), runtime.EXACT))


def in_transformers():
    model = transformers.AutoModelForCausalLM.from_pretrained("out/compressed_tensors")
    return torch.no_grad()(lambda tokens: model(tokens).logits[0])


def accuracy_by_hand(logits):
    tokenizer = tiny.tokenizer()

    def likelihood(question, choice):
        tokens = torch.tensor([tokenizer.encode(f"{question} {choice}")])
        each = logits(tokens).log_softmax(-1)[:-1].gather(1, tokens[0, 1:, None])
        return each[len(tokenizer.encode(question)) - 1 :].sum()

    chosen = [
        max(range(3), key=lambda n: likelihood(i["question"], i["choices"][n])) for i in ITEMS
    ]
    return sum(n == item["answer"] for n, item in zip(chosen, ITEMS, strict=True)) / len(ITEMS)


def test_a_missing_extra_or_task_is_refused_at_the_start(project, monkeypatch):
    project.set({"lm_eval.tasks": ["arc_esy"]})
    with pytest.raises(SystemExit, match=r"no task arc_esy\. Did you mean arc_easy"):
        project.run("resolve")
    project.set({"lm_eval.folder": "nowhere"})
    with pytest.raises(SystemExit, match="nowhere is no folder"):
        project.run("resolve")
    for key, module in [("lm_eval.tasks", "lm_eval"), ("wandb.project", "wandb")]:
        project.set({key: "one"})
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(SystemExit, match=f"pip install .*{module.replace('_', '-')}"):
            project.run("resolve")


@pytest.mark.parametrize(
    ("after", "outcome"),
    [
        ([0.21, 0.52, 0.91], "better"),
        ([0.19, 0.48, 0.89], "worse"),
        ([0.3, 0.45, 0.9], "within noise"),
        ([0.2, 0.5, 0.9], "unchanged"),
    ],
)
def test_a_gain_is_judged_by_the_paired_t_test(after, outcome):
    before, after = [0.2, 0.5, 0.9] * 2, after * 2
    found = intervals.paired_change(before, after, higher_is_better=True)
    assert found["outcome"] == outcome
    if outcome != "unchanged":
        low, high = stats.ttest_rel(after, before).confidence_interval()
        assert (found["change"], found["interval"]) == pytest.approx(
            ((high + low) / 2, (high - low) / 2)
        )
    assert intervals.paired_change([0.0], [9.0], True)["outcome"] == "within noise"


@pytest.mark.parametrize(
    ("texts", "marked"),
    [
        (("What is the sky", "What is a sky"), [" the", " a"]),
        (("What is", "What is the"), ["", " the"]),
        (("", "What"), ["", "What"]),
        (("é😀 the", "é😁 the"), ["😀", "😁"]),
    ],
)
def test_the_first_differing_token_is_found(texts, marked):
    spans = answers.first_differing_spans(tiny.tokenizer(), *texts)
    assert [text[slice(*span)] for text, span in zip(texts, spans, strict=True)] == marked
    assert answers.first_differing_spans(tiny.tokenizer(), texts[0], texts[0]) == [None, None]


def test_an_error_is_laid_to_the_layer_that_makes_it_also_after_a_rotation():
    sample, student = tiny.random_examples([28, 9]), tiny.model()
    matrices = fusion.random(residual_roles.find(student), seed=0)
    for name, make in fusion.replacements(student, matrices, student.device).items():
        student.get_parameter(name).data = make()
    expected = layer_error.trace(student, sample)
    student.model.layers[0].mlp.down_proj.weight.mul_(1.2)
    found = layer_error.errors(student, sample, expected)
    assert found["own"][0] > 0.05 and found["own"][1] < 1e-4 and found["accumulated"][1] > 0.05


@pytest.mark.parametrize(
    ("card", "licence"),
    [
        ("\ufeff---\r\nlicense: other\r\nlicense_name: qwen\r\n---\r\n", "qwen"),
        ("---\nlicense: [mit, cc0-1.0]\n---\n", "mit, cc0-1.0"),
        ("---\nlicense: [\n---\n", None),
        ("No front matter.", None),
    ],
)
def test_the_licence_is_read_or_said_to_be_unknown(tmp_path, card, licence):
    (tmp_path / "README.md").write_text(card)
    template, base = (
        Path("stages/core/templates/float_card.md"),
        pins.Pin("local", str(tmp_path), "0"),
    )
    made = {"version": "1", "libraries": {}, "device": None, "defaults": {}}
    known = model_card.write(tmp_path / "out", template, base, tmp_path, {}, made)
    assert known["licence"] == licence
    assert (licence or "not known") in (tmp_path / "out/README.md").read_text()
