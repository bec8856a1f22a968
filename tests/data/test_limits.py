"""A small file that would unpack or parse to gigabytes is refused quickly, in little memory."""

import gzip
import subprocess
import sys
import zipfile

import pyarrow
import pyzstd
import spellings
import tiny
from pyarrow import parquet

# One process reads them all. Its cap is on top of what the libraries take when they are imported.
READ = """
import resource, sys, time
import openpyxl, psutil, pyarrow.parquet
from stages.core.pipeline.pins import Pin
from stages.core.data.readers import sources
from stages.core.data.settings import Source
from stages.core.errors import UserError

for name in sys.argv[1:]:
    cap = psutil.Process().memory_info().data + 2**29
    resource.setrlimit(resource.RLIMIT_DATA, (cap, resource.RLIM_INFINITY))
    start = time.process_time()
    try:
        sum(1 for _ in sources.read(Pin("local", name), Source(source=name)))
    except UserError as error:
        print(error if time.process_time() - start < 10 else "slow")
"""


def cell(item, count):
    return gzip.compress(b'messages\n"[' + item * count + b'0]"\n', 1)


def test_bombs_are_refused_under_a_cap_on_memory(tmp_path):
    repeats = pyzstd.compress("é\n".encode() * 2**23) * 200
    files = {
        "values.csv.gz": (cell(b"0,", 6 * 10**6), "limit of 1,000,000 values"),
        "python.csv.gz": (cell(b"'a' ", 3 * 10**6), "limit of 524,288 characters"),
        "turns.csv.gz": (cell(b"{},", 10**5), "limit of 2,000 messages"),
        "row.jsonl": (b'{"text": "a"}\n[' + b"[]," * 5 * 10**6, "limit of 1,000,000 values"),
        "repeats.txt.zst": (repeats, "limit of 200 times"),
        "repeats.parquet.zst": (repeats, "limit of 200 times"),
    }
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    book = spellings.workbook(tmp_path / "book.xlsx", S=[["text"], ["a"]])
    with zipfile.ZipFile(book, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/padding.xml", b" " * 2**25)
    column = pyarrow.DictionaryArray.from_arrays([0] * 10**5, ["a" * 10**5])
    parquet.write_table(pyarrow.table({"text": column}), tmp_path / "d.parquet", store_schema=False)
    expected = {name: limit for name, (_, limit) in files.items()}
    expected |= dict.fromkeys(["book.xlsx", "d.parquet"], "limit of 200 times")

    command = [sys.executable, "-c", READ, *(str(tmp_path / name) for name in expected)]
    done = subprocess.run(command, cwd=tiny.ROOT, capture_output=True, text=True)
    assert not done.stderr
    for (name, limit), said in zip(expected.items(), done.stdout.splitlines(), strict=True):
        assert name in said and limit in said
