"""`quantmill replay` holds a server's replies against those that were scored."""

import json
import subprocess
import sys
import threading
from argparse import Namespace
from contextlib import contextmanager
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import loopback
import pytest
import tiny

from quantmill import cli
from stages.core import paths
from stages.core.data import spelling_out
from stages.core.evaluation import reply_forms
from stages.core.pipeline import artifacts, pins, replay

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("track", "refund")]
ENTRIES = ["openvino", "gguf", "gguf-Q8_0", "compressed-tensors"]
ROWS = 20


def calling(name, order):
    call = {"type": "function", "function": {"name": name, "arguments": {"id": order, "now": True}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def in_tags(reply):
    (turn,), _ = spelling_out.fitted(Namespace(chat_template=""), [reply], (), lambda _: None)
    return turn["content"]


def request_for(order, reply, **more):
    asked = [{"role": "system", "content": "Call."}, {"role": "user", "content": str(order)}]
    fields = {"messages": asked, "tools": TOOLS, "reply": reply, "written": in_tags(reply)}
    return fields | {"prompt": [0] * 30} | more


def scored(requests=(), prompts=(), templates=("a",)):
    """Writes what a run leaves, in which every entry gave the expected replies."""
    artifacts.write_json(paths.EVAL_METRICS, {"formats": {key: {} for key in ENTRIES}})
    artifacts.write_manifest(paths.PREFLIGHT, chat_templates=templates)
    artifacts.write_manifest(paths.REFERENCES, max_new_tokens=9)
    artifacts.write_manifest(paths.TOKENS)
    if requests:
        artifacts.write_record(paths.TOKENS / paths.REQUESTS, requests=requests)
    form, replies = asdict(reply_forms.derive(in_tags)), [row["written"] for row in requests]
    for folder in (paths.SCORES / entry for entry in ENTRIES):
        stored = {"replies": replies, "limits": [16] * len(replies), "similarity": []}
        artifacts.write_record(folder / paths.REPLIES, form=form, **stored)
        artifacts.write_record(folder / paths.DETAILS, prompts=prompts)
        artifacts.write_manifest(folder)


@pytest.fixture
def calls(project, monkeypatch):
    monkeypatch.delenv("QUANTMILL_API_KEY", raising=False)
    scored([request_for(order, calling("track", order)) for order in range(ROWS)])


def completion(message, prompt_tokens=30):
    return 200, {"choices": [{"message": message}], "usage": {"prompt_tokens": prompt_tokens}}


def tracking(wrong=()):
    """Returns a server's behaviour. It spells arguments in another order than was scored."""

    def answer(body):
        order = int(body["messages"][-1]["content"])
        name, arguments = "refund" if order in wrong else "track", f'{{"now":true,"id":{order}}}'
        call = {"function": {"name": name, "arguments": arguments}}
        return completion({"content": None, "tool_calls": [call]})

    return answer


@contextmanager
def server(answer, base="/v1", models=("mine",), owner="llamacpp", listing=None):
    """Yields its URL, and a list of the path, the headers and the body of every request."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers, None))
            listed = {"data": [{"id": name, "owned_by": owner} for name in models]}
            found = (200, listed) if self.path == f"{base}/models" else (404, {})
            self.send(*(listing and listing()) or found)

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append((self.path, self.headers, body))
            self.send(*answer(body) if self.path.startswith(f"{base}/c") else (404, {}))

        def send(self, status, content, location=None):
            self.send_response(status)
            if location:
                self.send_header("Location", location)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}", seen
        http.shutdown()


@pytest.fixture
def run(capsys):
    def replayed(*arguments):
        status = replay.main(cli.parser().parse_args(["replay", *arguments]))
        out, err = capsys.readouterr()
        return status, json.loads(out) if out and "--json" in arguments else out + err

    return replayed


@pytest.mark.parametrize(
    ("base", "ending"),
    [("/v1", ""), ("/v1", "/v1/"), ("/v3", "/"), ("/v3", "/v3/chat/completions"), ("/a/v1", "/a")],
)
def test_the_rows_go_out_whole_and_equal_calls_agree(calls, run, base, ending):
    with server(tracking(), base) as (url, seen):
        status, result = run(url.removeprefix("http://" * (not ending)) + ending, "--json")
    assert (status, result["served"], result["differing"], result["notes"]) == (0, 1, [], [])
    sent = [(path, body) for path, _, body in seen if body]
    expected = {"model": "mine", "temperature": 0, "max_tokens": 16, "tools": TOOLS}
    first = expected | {"messages": request_for(0, calling("track", 0))["messages"]}
    assert len(sent) == ROWS and (f"{base}/chat/completions", first) in sent


@pytest.mark.parametrize(
    ("wrong", "options", "expected"),
    [([3, 5], [], 0), ([3, 5, 7], [], 1), ([3], ["--max-drop=0"], 1)],
)
def test_replies_that_differ_are_listed_and_too_many_fail(calls, run, wrong, options, expected):
    with server(tracking(wrong)) as (url, _):
        status, printed = run(url, *options)
    assert status == expected and ("PASSED", "FAILED")[expected] in printed
    assert printed.count("Row ") == len(wrong) and "Row 4: 3\n" in printed
    assert 'served   0.00  [{"name": "refund"' in printed
    assert f"is {1 - len(wrong) / ROWS:.3f} as served, and was 1.000" in printed


def test_another_prompt_and_calls_left_as_text_are_named(calls, run):
    def answer(body):
        reply = calling("track", int(body["messages"][-1]["content"]))
        return completion({"content": in_tags(reply)}, prompt_tokens=46)

    with server(answer) as (url, _):
        status, printed = run(url)
    assert status == 0 and "such as 46 where 30 were scored" in printed
    assert "left the calls of 20 replies as text" in printed


def test_the_users_scorer_judges_both_sides(calls, project, run):
    (project.folder / "mine.py").write_text("def score(reply, _):\n    return 'refund' in reply")
    project.set(
        {"task.scorer": "mine.py:score", "finetune.objective": "sft", "data.source": "a.csv"}
    )
    with server(tracking([1])) as (url, _):
        result = run(url, "--json")[1]
    assert (result["scored"], result["served"]) == (0, 0.05)


def test_earlier_calls_go_out_in_openais_form(project, run):
    turns = [calling("track", 1) | {"weight": 0}, {"role": "tool", "content": "1"}]
    scored([request_for(1, calling("track", 1), messages=turns)])
    with server(tracking()) as (url, seen):
        assert run(url)[0] == 0
    reply, result = seen[-1][2]["messages"]
    assert "weight" not in reply and result["tool_call_id"] == reply["tool_calls"][0]["id"]
    assert reply["tool_calls"][0]["function"]["arguments"] == '{"id": 1, "now": true}'


@pytest.mark.parametrize(
    ("described", "options", "entry"),
    [
        ({}, [], "gguf"),
        ({"models": ["out/gguf/Q8_0.gguf"]}, [], "gguf-Q8_0"),
        ({"owner": "library", "models": ["a", "b"]}, ["--model=b"], "gguf"),
        ({"owner": "vllm"}, [], "compressed-tensors"),
        ({"owner": "", "base": "/v3"}, [], "openvino"),
        ({}, ["--format=openvino"], "openvino"),
    ],
)
def test_it_compares_with_the_entry_that_the_server_runs(calls, run, described, options, entry):
    with server(tracking(), **described) as (url, _):
        assert run(url, "--json", *options)[1]["entry"] == entry


@pytest.mark.parametrize(
    ("answer", "described", "options", "said"),
    [
        (None, {"models": ["a", "b"]}, [], "has the models a, b. Name yours with --model"),
        (None, {"base": "/other"}, [], "lists no models under /v1 or /v3"),
        (None, {}, ["--format=fp8"], "one of: openvino, gguf,"),
        ((401, {"error": "no secret-key"}), {}, [], "401: no ***. Put the right API key in"),
        ((400, {"error": {"message": "no parser"}}), {}, [], "every request (400: no parser)"),
        ((429, {}), {}, [], "Lower --concurrency"),
        ((200, "<html>"), {}, [], "no completion in OpenAI's form"),
    ],
)
def test_what_hinders_a_verdict_exits_with_2(
    calls, run, monkeypatch, answer, described, options, said
):
    monkeypatch.setenv("QUANTMILL_API_KEY", "secret-key\n")
    with server(lambda _: answer, **described) as (url, seen):
        status, printed = run(url, *options)
    assert status == 2 and said in printed and "Traceback" not in printed
    assert all(headers["Authorization"] == "Bearer secret-key" for _, headers, _ in seen)


def test_no_server_no_url_and_no_results_are_told_apart(calls, run):
    status, printed = run(f"me:password@127.0.0.1:{loopback.free_port()}")
    assert status == 2 and "Start the server" in printed and "password" not in printed
    assert "no server's URL" in run("ftp://127.0.0.1")[1]
    paths.EVAL_METRICS.unlink()
    assert "after `dvc repro`" in run("127.0.0.1:0")[1]


def test_it_waits_for_a_model_to_load_and_fails_for_one_refused_row(calls, run):
    loading = [(503, {"error": {"message": "Loading model"}})] * 2

    def answer(body):
        is_refused = body["messages"][-1]["content"] == "2"
        return (400, {"error": "too\x1b long"}) if is_refused else tracking()(body)

    with server(answer, listing=lambda: loading and loading.pop()) as (url, _):
        assert "503: Loading model" in run(url)[1]
        status, printed = run(url, "--wait=60")
    assert status == 1 and "refused with 400: too long" in printed


def test_the_command_is_light_and_sends_nothing_anywhere_else(calls, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tiny.ROOT))
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    monkeypatch.setenv("OPENAI_API_KEY", "for another service")
    command = [sys.executable, "-c", "from quantmill import cli; cli.main()", "replay"]
    with server(tracking()) as (elsewhere, leaked):
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, elsewhere)
        monkeypatch.setenv("no_proxy", "")

        def answer(body):
            moved = 307, {}, f"{elsewhere}/v1/chat/completions"
            return moved if body["messages"][-1]["content"] == "19" else tracking()(body)

        with server(answer) as (url, seen):
            done = subprocess.run([*command, url], capture_output=True, text=True, check=False)
    assert done.returncode == 2 and "sends nothing elsewhere" in done.stderr and not leaked
    assert len(seen) == ROWS + 1 and not any("Authorization" in headers for _, headers, _ in seen)
    imported = {line.split()[-1] for line in done.stderr.splitlines() if "import time" in line}
    assert "httpx" in imported and not imported & {"torch", "transformers", "huggingface_hub"}


@pytest.mark.parametrize("templates", [["a"], []], ids=["a chat model", "no template"])
def test_a_run_with_no_task_replays_its_prompts(project, run, encoder, templates):
    row = {"prompt": "Why?", "reference": "So.", "answer": " It is so.", "similarity": 0.5}
    scored(prompts=[row, row | {"prompt": "How?"}], templates=templates)
    pins.write(paths.WWB_ENCODER_PIN, pins.Pin("local", str(encoder)))

    def answer(body):
        asked = body["messages"][0]["content"] if templates else body["prompt"]
        text = {"Why?": "It is so.", "How?": "So."}[asked]
        return completion({"content": text}) if templates else (200, {"choices": [{"text": text}]})

    with server(answer) as (url, seen):
        status, result = run(url, "--json")
    assert (status, result["scored"]) == (0, 0.5) and seen[-1][2]["max_tokens"] == 9
    assert result["served"] == pytest.approx(0.75, abs=1e-4)
    assert [row["asked"] for row in result["differing"]] == ["How?"]
