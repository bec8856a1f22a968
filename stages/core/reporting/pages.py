"""Fills in the templates of reports and model cards, and lays out tables as text."""

from pathlib import Path
from typing import Any

import jinja2

_ROOT = Path(__file__).resolve().parents[3]


def write(file: Path, template: Path, **values: Any) -> None:
    """Renders `template` into `file`. In HTML every value is escaped, unless it says otherwise."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ROOT / template.parent),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    text = environment.get_template(template.name).render(**values)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)  # It may be a link into DVC's cache.
    file.write_text(text.replace("\0", "\ufffd"), encoding="utf-8", errors="replace")


def announce(content: dict[str, Any], model: Path, report: Path) -> None:
    """Prints the gist of a report."""
    print(f"\n{_aligned(content['table'])}\n\n{content['verdict']}")
    for note in content.get("notes", ()):
        print(note)
    print(f"The model is in {model}, and the report in {report}.\n")


def _aligned(table: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "   ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table
    )
