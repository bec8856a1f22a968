"""Writes the same rows in the ways that people, Windows and spreadsheets save them."""

import csv
import gzip
import io
import json

import pyarrow
from pyarrow import parquet

# From text to bytes.
ENCODINGS = {
    "utf-8": lambda text: text.encode(),
    "bom-crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "cp1252": lambda text: text.encode("cp1252"),
    "no-last-line-end": lambda text: text.removesuffix("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


def table(rows, delimiter=",", above="", between="", cell=json.dumps, **options):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", **options)
    text.write(above)
    for cells in [list(rows[0]), *(row.values() for row in rows)]:
        writer.writerow([one if isinstance(one, str) else cell(one) for one in cells])
        text.write(between)
    return text.getvalue()


def dumped(value, **options):
    return json.dumps(value, ensure_ascii=False, **options) + "\n"


def shouting(value):
    if isinstance(value, dict):
        return {key.upper().replace("_", " "): shouting(inner) for key, inner in value.items()}
    return [shouting(one) for one in value] if isinstance(value, list) else value


# From rows to text, by the file's name.
LAYOUTS = {
    "plain.jsonl": lambda rows: "".join(map(dumped, rows)),
    "gaps.JSONL": lambda rows: "\n" + "\n{}\n".join(map(dumped, shouting(rows))),
    "lines.json": lambda rows: "".join(map(dumped, rows)),
    "list.json": dumped,
    "pretty.json": lambda rows: dumped(rows, indent=2),
    "wrapped.json": lambda rows: dumped({"version": 1, "data": rows}),
    "plain.csv": table,
    "semicolons.csv": lambda rows: table(shouting(rows), ";", above="sep=;\n", between=";;\n"),
    "title.csv": lambda rows: table(rows, above="Our data, as of May\n\n", between="\n"),
    "named.csv": lambda rows: table(rows, above=f"{next(iter(rows[0])).title()}\n"),
    "quoted.csv": lambda rows: table(rows, quoting=csv.QUOTE_ALL),
    "pandas.csv": lambda rows: table([{"": str(i)} | r for i, r in enumerate(rows)], cell=repr),
    "tabs.tsv": lambda rows: table(rows, "\t"),
}


def files(folder, rows):
    """Every layout in every encoding, and Parquet."""
    for name, layout in LAYOUTS.items():
        yield from encoded(folder, name, layout(rows))
    parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
    yield folder / "rows.parquet"
    (folder / "rows.parquet.gz").write_bytes(gzip.compress((folder / "rows.parquet").read_bytes()))
    yield folder / "rows.parquet.gz"


def encoded(folder, name, text):
    for encoding, encode in ENCODINGS.items():
        file = folder / (f"{encoding}-{name}" + ".gz" * (encoding == "gzip"))
        file.write_bytes(encode(text))
        yield file
