"""Writes the same rows in the ways that people, Windows and spreadsheets save them."""

import bz2
import csv
import gzip
import io
import json
import lzma

import openpyxl
import pyarrow
import pyzstd
from pyarrow import feather, ipc, parquet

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
    "zstd-frames": lambda text: b"".join(pyzstd.compress(p.encode()) for p in (text[:9], text[9:])),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode("utf-8-sig")),
}
_SUFFIXES = {"gzip": ".gz", "zstd-frames": ".ZST", "bzip2": ".bz2", "xz": ".xz"}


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
    """Every layout in every encoding, and Parquet, Arrow and Excel."""
    for name, layout in LAYOUTS.items():
        yield from encoded(folder, name, layout(rows))
    parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
    yield folder / "rows.parquet"
    (folder / "rows.parquet.gz").write_bytes(gzip.compress((folder / "rows.parquet").read_bytes()))
    yield folder / "rows.parquet.gz"
    columns = pyarrow.Table.from_pylist(rows)
    feather.write_feather(columns, folder / "file.arrow")
    with ipc.new_stream(folder / "stream.arrow", columns.schema) as stream:
        stream.write(columns)
    yield from (folder / "file.arrow", folder / "stream.arrow")
    cells = [[c if isinstance(c, str) else json.dumps(c) for c in row.values()] for row in rows]
    header = list(rows[0])
    yield workbook(folder / "plain.xlsx", Sheet=[header, *cells])
    spaced = [[None, *one] for row in cells for one in (row, [])]
    titled = [[header[0].title()], [], [None, *shouting(rows[0])], *spaced]
    yield workbook(folder / "titled.XLSX", Notes=[["Made in May"]], Data=titled)
    yield workbook(folder / "parts.xlsx", May=[header, cells[0]], June=[header, *cells[1:]])


def workbook(file, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file


def encoded(folder, name, text):
    for encoding, encode in ENCODINGS.items():
        file = folder / (f"{encoding}-{name}" + _SUFFIXES.get(encoding, ""))
        file.write_bytes(encode(text))
        yield file
