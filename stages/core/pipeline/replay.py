"""`quantmill replay`: has the user's server answer what an export was scored on.

It exits with 1 if the server scores less than the export did, and with 2 if it cannot tell.
"""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from tqdm import tqdm

from stages.core import params, paths
from stages.core.errors import UserError
from stages.core.evaluation import grading
from stages.core.evaluation.chat_server import KEY_VARIABLE, Reply, Server
from stages.core.pipeline import artifacts, failures, pins
from stages.core.report import replayed
from stages.core.report.replayed import Replayed, Row

Ask = Callable[[Callable[[dict[str, Any]], Reply], list[dict[str, Any]]], list[Reply]]
# How the entries for a server begin, by the owner that it gives its models. vLLM runs the others.
_ENTRIES = {"llamacpp": "gguf", "library": "gguf", "ovms": "openvino"}


def main(options: Namespace) -> int:
    """Returns the exit status."""
    try:
        failures.run(lambda: _show(_replay(options), options.json))
    except SystemExit as stop:
        if isinstance(stop.code, int):
            return stop.code
        print(stop.code, file=sys.stderr)
        return 2
    return 0


def _show(result: Replayed, as_json: bool) -> None:
    print(json.dumps(replayed.record(result), indent=2) if as_json else replayed.text(result))
    sys.stdout.flush()
    if not result.passed:
        sys.exit(1)


def _replay(options: Namespace) -> Replayed:
    entries = _scored_entries()
    if options.format and options.format not in entries:
        raise UserError(
            f"{options.format} was not scored here. Give --format one of: {', '.join(entries)}."
        )
    key = os.environ.get(KEY_VARIABLE, "").strip()
    with closing(Server(options.url, key, options.timeout)) as server:

        def ask(send: Callable[[dict[str, Any]], Reply], rows: list[dict[str, Any]]) -> list[Reply]:
            with ThreadPoolExecutor(options.concurrency) as pool:
                replies = list(tqdm(pool.map(send, rows), "replaying", len(rows), leave=False))
            if all(reply.error for reply in replies):
                raise UserError(
                    f"{server.address} refuses every request ({replies[0].error}). "
                    "Start it as docs/deploying.md shows, and look at its log."
                )
            return replies

        server.find(options.model, options.wait)
        entry = options.format or _entry_for(server, entries)
        if (paths.TOKENS / paths.REQUESTS).exists():
            measure, rows, notes = "task_score", *_of_task(server, paths.SCORES / entry, ask)
        else:
            measure, rows, notes = "similarity", _of_prompts(server, paths.SCORES / entry, ask), []
    return Replayed(server.address, server.model, entry, measure, rows, notes, options.max_drop)


def _scored_entries() -> list[str]:
    metrics = json.loads(paths.EVAL_METRICS.read_bytes()) if paths.EVAL_METRICS.exists() else {}
    entries = list(metrics.get("formats", ()))
    needed = [paths.PREFLIGHT, paths.TOKENS, *(paths.SCORES / entry for entry in entries)]
    if not entries or not all((folder / artifacts.MANIFEST).exists() for folder in needed):
        raise UserError(
            "no language model has been scored here. Run this in its pipeline folder, after "
            "`dvc repro` or `dvc pull`."
        )
    return entries


def _entry_for(server: Server, entries: list[str]) -> str:
    """Returns the first entry that such a server runs, or the one whose file it names."""
    kind = "openvino" if server.address.endswith("/v3") else _ENTRIES.get(server.owner.lower())
    if kind:
        fitting = [entry for entry in entries if entry.startswith(kind)]
    else:
        others = [entry for entry in entries if not entry.startswith(tuple(_ENTRIES.values()))]
        fitting = others if server.owner == "vllm" else []
    file = Path(server.model).name.removesuffix(".gguf")
    named = [entry for entry in fitting if entry == f"gguf-{file}"]
    named += [entry for entry in fitting if (entry, file) == ("gguf", "Q4_K_M")]
    return [*named, *fitting, *entries][0]


def _of_task(server: Server, scores: Path, ask: Ask) -> tuple[list[Row], list[str]]:
    """Returns the held-out rows, and what the replies show of how the server is set up."""
    requests = artifacts.read_record(paths.TOKENS / paths.REQUESTS)["requests"]
    stored = artifacts.read_record(scores / paths.REPLIES)
    if len(stored.get("limits", ())) != len(requests):
        raise UserError("the scored replies are out of date. Run `dvc repro`, and replay again.")
    task = grading.read(paths.TOKENS, scores, grading.load_scorer(params.load().task.scorer))
    replies = ask(
        lambda row: server.chat(row["messages"], row["tools"], row["limit"]),
        [row | {"limit": limit} for row, limit in zip(requests, stored["limits"], strict=True)],
    )
    given = [reply.message for reply in replies]
    served = task.grade_all(given, [] if task.scorer else task.similarities(given, _cosines))
    scored = task.grade_all(stored["replies"], stored["similarity"])
    rows = [
        Row(
            asked=case.messages[-1]["content"],
            expected=grading.shown(case.expected),
            scored=before.text,
            served=now.text,
            scored_score=before.score,
            served_score=0.0 if reply.error else now.score,
            differs=bool(reply.error) or now.value != before.value,
            error=reply.error,
        )
        for case, before, now, reply in zip(task.cases, scored, served, replies, strict=True)
    ]
    lengths = [(r.prompt_tokens, len(q["prompt"])) for r, q in zip(replies, requests, strict=True)]
    unparsed = sum(
        bool(request["tools"] and task.parse(n, message).calls and not message.get("tool_calls"))
        for n, (request, message) in enumerate(zip(requests, given, strict=True))
    )
    return rows, replayed.notes(lengths, unparsed)


def _of_prompts(server: Server, scores: Path, ask: Ask) -> list[Row]:
    """Returns the WWB prompts, with each answer's similarity to the original model's."""
    if not (prompts := artifacts.read_record(scores / paths.DETAILS)["prompts"]):
        raise UserError(
            "this run has no task and answered no prompts, so there is nothing to replay. "
            "Raise wwb.samples, and run `dvc repro`."
        )
    limit = artifacts.read_manifest(paths.REFERENCES)["max_new_tokens"]
    has_template = artifacts.read_manifest(paths.PREFLIGHT)["chat_templates"]
    _encoder()  # If it is missing, that shows before any request.

    def send(row: dict[str, Any]) -> Reply:
        if has_template:  # It brings the system prompt itself.
            return server.chat([{"role": "user", "content": row["prompt"]}], (), limit)
        return server.complete(row["prompt"], limit)

    replies = ask(send, prompts)
    answers = [_whole(reply, row["answer"]) for reply, row in zip(replies, prompts, strict=True)]
    similarities = {n: 0.0 for n, reply in enumerate(replies) if reply.error}
    changed = [n for n, row in enumerate(prompts) if answers[n] != row["answer"]]
    if changed := [n for n in changed if n not in similarities]:
        pairs = [prompts[n]["reference"] for n in changed], [answers[n] for n in changed]
        similarities |= zip(changed, _cosines(*pairs), strict=True)
    return [
        Row(
            asked=row["prompt"],
            expected=row["reference"],
            scored=row["answer"],
            served=answers[n],
            scored_score=row["similarity"],
            served_score=similarities.get(n, row["similarity"]),
            differs=n in similarities,
            error=replies[n].error,
        )
        for n, row in enumerate(prompts)
    ]


def _whole(reply: Reply, scored: str) -> str:
    """Returns the answer with its reasoning, which a server sets apart and trims."""
    thought, content = (reply.message.get(key, "") for key in ("reasoning_content", "content"))
    bare = scored.replace("<think>", "").replace("</think>", "")
    if scored.strip() == content.strip() or (
        bare != scored and bare.split() == f"{thought} {content}".split()
    ):
        return scored
    ending = f"\n</think>\n\n{content}" if content else ""
    return f"<think>\n{thought.strip()}{ending}" if thought else str(content)


def _cosines(expected: list[str], given: list[str]) -> list[float]:
    from stages.core.evaluation import wwb  # sentence-transformers takes seconds to import

    return wwb.similarity(wwb.load_encoder(_encoder()), expected, given)


def _encoder() -> Path:
    pin = pins.read(paths.WWB_ENCODER_PIN)
    try:
        return pins.fetch(pin)
    except UserError as error:
        raise UserError(
            f"{pin.name} compares the answers, and replay downloads nothing. "
            f"Run `hf download {pin.name} --revision {pin.version}` first."
        ) from error


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"  # The hub's library reads this when it is first imported.
    sys.exit(main(Namespace(**json.loads(sys.argv[1]))))
