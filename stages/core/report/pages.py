"""Fills in the templates of reports and model cards, and lays out tables as text."""

import html
import re
from pathlib import Path
from typing import Any

import jinja2
from tabulate import tabulate

from stages.core import paths


def write(file: Path, template: Path, **values: Any) -> None:
    """Renders `template` into `file`. In HTML every value is escaped, unless it says otherwise."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(paths.ROOT / template.parent),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"markdown": _markdown, "code": _code, "fence": _fence}
    text = environment.get_template(template.name).render(**values)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)  # It may be a link into DVC's cache.
    file.write_text(text.replace("\0", "\ufffd"), encoding="utf-8", errors="replace")


def _markdown(value: object) -> str:
    """Returns text that Markdown shows as it is, on one line."""
    line = html.escape(" ".join(str(value).split()), quote=False)
    return re.sub(r"[\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)


def _code(value: object) -> str:
    """Returns `value` as a span of code."""
    line = " ".join(str(value).split())
    return f"<code>{_markdown(line)}</code>" if re.search("[`<>]", line) else f"`{line}`"


def _fence(text: str) -> str:
    """Returns a fence that no run of backticks in `text` can close."""
    return "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])


def announce(content: dict[str, Any], folders: object, report: Path) -> None:
    """Prints the gist of a report."""
    if content.get("task"):
        print(f"\n{aligned(content['task'])}")
    for confusion in content.get("confusions", ()):
        print(confusion["sentence"])
    if "gates" in content:
        print(f"\n{verdict_text(content['gates'])}")
    if content.get("ladder"):
        print(f"\n{aligned(content['ladder'])}")
        print(f"\nWhat follows is about {content['entry'].name}, the first of export.formats.")
    if changed := content.get("changed"):
        print(f"\nWhat did tuning change?\n{changed['sentence']}\n\nWhat did rounding cost?")
    if "kinds" in content:
        print(f"\n{aligned(content['kinds'])}\n\n{content['calibration']}".rstrip())
    print(f"\n{aligned(content['table'])}\n\n{content['verdict']}")
    for note in content.get("notes", ()):
        print(note)
    if content.get("rows"):
        print(f"Every held-out row is in {report.with_name('replies.csv')}, with each reply.")
    print(f"The model is in {folders}, and the report in {report}.\n")


def verdict_text(verdict: dict[str, Any]) -> str:
    """Returns what `gates.described` gave, for a terminal."""
    table = [aligned(verdict["table"])] * (len(verdict["table"]) > 1)
    return "\n\n".join([verdict["sentence"], *table, *verdict["advice"]])


def aligned(table: list[list[str]], labels: int = 1) -> str:
    """Returns the rows in columns: so many `labels` to the left, and figures to the right."""
    sides = ["left"] * labels + ["right"] * (len(table[0]) - labels)
    options = {"disable_numparse": True, "preserve_whitespace": True}
    return str(tabulate(table, tablefmt="plain", colalign=sides, **options))
