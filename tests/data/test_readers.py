"""The same content gives the same result in any spelling, or a message that names the line."""

import gzip
import json
import lzma
from pathlib import Path

import pytest
import pyzstd
import spellings
import tiny
import yaml
from hypothesis import given
from hypothesis import strategies as st

from stages.core.data.readers import json_rows, plain_text, prompt_files, sources
from stages.core.data.settings import Source
from stages.core.errors import UserError
from stages.core.evaluation import answers
from stages.core.pipeline import pins

SYSTEM = "Be brief; be kind."
PAIRS = [("Café, or tea?", 'Say "tea" — it\u2019s\n\nbetter.'), ("NA", "null"), ("007", " 1.50")]
CHATS = [
    [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": asked},
        {"role": "assistant", "content": given},
    ]
    for asked, given in PAIRS
]


def sharegpt(names, *contents):
    return [{"from": name, "value": one} for name, one in zip(names.split(), contents, strict=True)]


FORMS = {
    "messages": [{"messages": chat} for chat in CHATS],
    "sharegpt": [{"conversations": sharegpt("system human gpt", SYSTEM, *p)} for p in PAIRS],
    "anteater": [
        {"system": SYSTEM, "mask": "User", "conversations": sharegpt("User Assistant", *pair)}
        for pair in PAIRS
    ],
    "orca": [{"id": "x", "system_prompt": SYSTEM, "question": q, "response": r} for q, r in PAIRS],
    "alpaca": [{"system": SYSTEM, "instruction": q, "input": "", "output": r} for q, r in PAIRS],
    "answer": [{"system": SYSTEM, "question": q, "answer": r} for q, r in PAIRS],
    "response": [{"system": SYSTEM, "prompt": q, "response": r} for q, r in PAIRS],
    "completion": [{"system": SYSTEM, "prompt": q, "completion": r} for q, r in PAIRS],
}


def read(path, **options):
    found = sources.read(pins.Pin("local", str(path)), Source(source=str(path), **options))
    return [getattr(item, "messages", item) for item in found]


def contents(path, **options):
    return [[turn["content"] for turn in chat] for chat in read(path, **options)]


@pytest.mark.parametrize("form", FORMS)
def test_conversations_in_every_spelling(tmp_path, form):
    for file in spellings.files(tmp_path, FORMS[form]):
        assert read(file) == CHATS, file.name


def test_text_in_every_spelling(tmp_path):
    cells = [cell for pair in PAIRS for cell in pair]
    text = "".join(f"{cell}\n" for cell in cells)
    files = [
        *spellings.files(tmp_path, [{"text": cell, "id": "x"} for cell in cells]),
        *spellings.encoded(tmp_path, "notes.md", text),
    ]
    for file in files:
        assert read(file) == text.splitlines(keepends=True), file.name


@pytest.mark.parametrize("name", ["eval", "selection", "train"])
def test_the_shipped_prompts_in_every_spelling(tmp_path, name):
    shipped = prompt_files.read(tiny.ROOT / f"data/{name}_prompts.txt")
    asked = [*filter(str.isascii, shipped[:40]), "NA", "no", "1.50", 'Café: "why", or why not?']
    files = [
        *spellings.files(tmp_path, [{"prompt": one, "id": "x"} for one in asked]),
        *spellings.encoded(tmp_path, "p.txt", "\n\n".join(f" {one} " for one in asked * 2)),
        *spellings.encoded(tmp_path, "one.csv", "Prompts\n" + "\n".join(asked)),
        *spellings.encoded(tmp_path, "strings.jsonl", "".join(map(spellings.dumped, asked))),
        *spellings.encoded(tmp_path, "keyed.json", spellings.dumped({"prompts": asked})),
    ]
    for number, tree in enumerate(
        [asked, {"en": {"Prompts": asked}}, [{"prompt": p} for p in asked]]
    ):
        files += spellings.encoded(tmp_path, f"{number}.yaml", yaml.dump(tree, allow_unicode=True))
    answers.write(tmp_path / "wwb.csv", answers.Answers(asked, ["a\nb"] * len(asked)))
    for file in [*files, tmp_path / "wwb.csv"]:
        assert prompt_files.read(file) == asked, file.name


def test_unquoted_yaml_prompts_stay_text(tmp_path):
    (tmp_path / "p.yml").write_text("- no\n- null\n- 1.50\n- 2020-01-02\n")
    assert prompt_files.read(tmp_path / "p.yml") == ["no", "null", "1.50", "2020-01-02"]


CELL = st.text(st.sampled_from("ab é€\"',;|\t\n\\{}[]"), min_size=1, max_size=12).filter(str.strip)


@given(
    st.lists(st.tuples(CELL, CELL), min_size=1, max_size=4),
    st.sampled_from(list(spellings.LAYOUTS)),
    st.sampled_from(list(spellings.ENCODINGS)),
)
def test_any_cells_survive_any_spelling(tmp_path_factory, pairs, name, encoding):
    text = spellings.LAYOUTS[name]([{"prompt": q, "completion": r} for q, r in pairs])
    file = tmp_path_factory.getbasetemp() / name
    file.write_bytes(spellings.ENCODINGS[encoding](text))
    try:
        assert contents(file) == [list(pair) for pair in pairs]
    except UserError as refusal:  # A few odd signs tell no encoding, and tabs may hide rows.
        doubt = "save it as UTF-8" if encoding in ("cp1252", "utf-16-be") else "a quote that opens"
        assert doubt in str(refusal)


@given(
    st.lists(st.dictionaries(CELL, st.none() | st.booleans() | CELL), max_size=5), st.integers(1, 9)
)
def test_json_is_read_alike_wherever_its_pieces_end(tmp_path_factory, values, size):
    file = tmp_path_factory.getbasetemp() / "pieces.json"
    file.write_text(json.dumps(values, indent=1))
    starts = [n for n, line in enumerate(file.read_text().splitlines(), 1) if line[:2] == " {"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain_text, "_PIECE_CHARS", size)
        found = list(json_rows.rows(file))
    assert found == [(f"{file}, line {n}", one) for n, one in zip(starts, values, strict=True)]


def test_parameters_choose_the_columns(tmp_path):
    file = tmp_path / "rows.jsonl"
    row = {"Text": "t", "instruction": "i", "input": "more", "output": 42, "Chosen": CHATS[0]}
    tiny.write_jsonl(file, [row])
    assert read(file, format="text") == ["t\n"]
    assert contents(file, format="instruction") == [["i\n\nmore", "42"]]
    assert read(file, column="INPUT") == ["more\n"]
    assert read(file, column="chosen") == [CHATS[0]]
    assert contents(file, column=["input", "text"]) == [["more", "t"]]
    assert read(file, column=["text", "input", "output"])[0][0] == {
        "role": "system",
        "content": "t",
    }


def test_a_folder_is_read_in_order_without_what_only_describes_it(tmp_path):
    (tmp_path / "b").mkdir()
    files = {
        "a.md": "one",
        "b/c.txt": "two",
        "README.md": "about",
        ".hidden.txt": "x",
        "d.png": "x",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert read(tmp_path) == ["about\n", "one\n", "two\n"]
    tiny.write_jsonl(tmp_path / "e.jsonl", FORMS["orca"])
    assert read(tmp_path) == ["one\n", "two\n", *CHATS]


GOOD = b'{"text": "fine"}\n'
FAULTS = [
    ("d.txt", b"fine\n\x81\x8d\xe0\xe1", "line 2: this is not text in UTF-8"),
    ("d.txt", "Süße Äpfel\n".encode() * 999 + b"f\xfcr\n", "line 1000: this is not text in UTF-8"),
    ("d.txt", "Café\n".encode() + b"Caf\xe9", "line 2: .*Mend that line"),
    ("d.txt", "Dziękuję, paczka będzie jutro.".encode("cp1250"), "save it as UTF-8"),
    ("d.txt", "A fűtő előtt ülő nő késő este jött.".encode("cp1250"), "save it as UTF-8"),
    ("d.txt", "Tea? It\u2019s better.".encode("mac_roman"), "save it as UTF-8"),
    ("d.txt", "привет".encode("cp1251"), "save it as UTF-8"),
    ("d.csv", b"```\ntext\nfine\n```", "line 1: '```' is Markdown"),
    ("d.csv", b"| text | id |\n|---|---|\n| a | 1 |", "line 2: .* is Markdown"),
    ("d.tsv", b'text\tid\na\t"1\nb\t2"', "line 2: a quote that opens here"),
    ("d.csv", b'text,id\n"a,1\nb,2"', "line 2: a quote that opens here"),
    ("d.json", b'[\n{"text": "a"},\n{"text" "b"}]', "line 3: not valid JSON"),
    ("d.json", b'[{"text": "\\ud83d!"}]', "line 1: .*half of a character"),
    ("d.docx", b"PK\x03\x04\x14\x00\x00\x00\x08\x00", "line 1: .*not text"),
    ("d.xlsx", b"PK\x03\x04\x14\x00\x00\x00\x08\x00", "damaged, or has a password"),
    ("d.xlsx", b"text\nfine", "Save it again as .xlsx"),
    ("d.arrow", b"text\nfine", "truncated or damaged"),
    ("d.jsonl.zst", pyzstd.compress(GOOD * 99)[:-5], "truncated or damaged"),
    ("d.txt.xz", lzma.compress(GOOD * 99)[:-9], "truncated or damaged"),
    ("d.jsonl.txt", b"\n" + GOOD, "rows of JSON.*Rename it to end in .jsonl"),
    ("d.txt", b"[\n" + GOOD + b"]", "holds rows of JSON"),
    ("d.txt", b"Question;Answer\nWhy?;So.", "rows of a table.*end in .csv"),
    ("d.txt", "text".encode("utf-16")[:-1], "not text in UTF-16"),
    ("d.txt.gz", gzip.compress(GOOD * 99)[:-9], "truncated or damaged"),
    ("d.parquet", b"PAR1 and no more", "truncated or damaged"),
    ("d.yaml", b"- text", "JSON Lines"),
    ("d.jsonl", GOOD + b"\n{'text': 1}\n" + GOOD, "line 3: not valid JSON"),
    ("d.jsonl", GOOD + GOOD[:-5], "line 2: not valid JSON"),
    ("d.json", b"[\n" + GOOD, "line 2: not valid JSON .Incomplete"),
    ("d.jsonl", GOOD + b'{"body": "x"}', "line 2: the row has body. Expected: text; messages"),
    ("d.jsonl", b'{"text": "a", "prompt": "b", "completion": "c"}', "line 1: .*text or as prompt"),
    ("d.jsonl", b'{"text": "a", "TEXT": "b"}', "line 1: .*only in letter case"),
    ("d.jsonl", b'{"text": {"a": 1}}', "line 1: .*where text should"),
    ("d.jsonl", b'{"text": "\\ud83d"}', "line 1: .*half of a character"),
    ("d.jsonl", b'{"messages": "hello"}', "line 1: .*not a list of messages"),
    ("d.jsonl", b'{"messages": [{"role": "bob", "content": ""}]}', "'bob' is not a known role"),
    ("d.jsonl", b'{"messages": [{"role": "user"}]}', "needs role and content"),
    ("d.csv", b"", "is empty"),
    ("d.csv", b"\nbody,id\nx,1", "line 2: 'body,id' is not a header"),
    ("d.csv", b"text,Text\na,b", "line 1: two columns are named 'text'"),
    ("d.csv", b'title\ntext,id\n"a\nb",1\nTea, please,2', "line 5: 3 cells"),
    ("d.csv", b'text\n"Why?\nHow?', "line 2: .*double quotes"),
    ("d.jsonl", GOOD + b'{"text": ' + b"[" * 10**5, "line 2: .*nested deeper than the limit of 32"),
    ("d.jsonl", b'{"text": "a", "x": ' + b"[" * 40 + b"]" * 40 + b"}", "nested deeper"),
    ("d.csv", b"messages\n" + b"[" * 10**5, "line 2: .*nested deeper"),
]


@pytest.mark.parametrize(
    "line", ["It is £5 at 20°C", "Ask Renée \u2013 she\u2019s in", "Größe: 5 €"]
)
def test_windows_1252_with_few_accents_is_read(tmp_path, line):
    text = "A plain line, of which there are many.\n" * 999 + f"{line}\n"
    (tmp_path / "d.txt").write_bytes(text.encode("cp1252"))
    assert "".join(read(tmp_path / "d.txt")) == text


def test_nan_in_a_list_is_an_empty_cell(tmp_path):
    (tmp_path / "d.json").write_text('[{"prompt": "a: NaN,", "input": NaN, "response": 1.50}]')
    assert contents(tmp_path / "d.json") == [["a: NaN,", "1.50"]]


@pytest.mark.parametrize(("name", "content", "message"), FAULTS, ids=[f[2] for f in FAULTS])
def test_a_fault_in_the_data_is_placed_and_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as refusal:
        read(tmp_path / name)
    assert name in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [
        ("d.jsonl", '{"text": "', "a"),
        ("d.csv", "text\n", "a"),
        ("d.csv", 'text\n"', "a" * 999 + "\n"),
    ],
    ids=["json", "csv-line", "csv-cell"],
)
def test_a_row_has_a_limit(tmp_path, name, start, unit):
    (tmp_path / name).write_text(start + unit * (2**25 // len(unit)))
    with pytest.raises(UserError, match=r"line \d: .*limit of 16,777,216 characters"):
        read(tmp_path / name)


def test_a_line_of_plain_text_has_none(tmp_path):
    (tmp_path / "d.txt").write_text("word " * 2**22)
    assert "".join(read(tmp_path / "d.txt")) == "word " * 2**22 + "\n"


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", "\n \n", "no prompts"),
        ("p.jsonl", '{"query": "Why?"}', "line 1: the row has query"),
        ("p.csv", "query\nWhy?", "line 1: 'query' is not a header"),
        ("p.yaml", "- Fine\n- Say this: why?", "line 2: .*quotes around a prompt"),
        ("p.yaml", "en: [a]\ncn: [b]", "expected one list"),
        ("p.yaml", "- [", "not valid YAML"),
        ("p.yaml", ALIASES, "expected one list"),
        ("p.yaml", "- a\n" * 2**21, "longer than the limit for YAML"),
    ],
    ids=lambda value: value[:20],
)
def test_a_fault_in_the_prompts_is_placed_and_named(tmp_path, name, content, message):
    Path(tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        prompt_files.read(tmp_path / name)


@pytest.mark.parametrize("word", ["π", "café", "東京", "привет", "مرحبا", "°", "√", "😀", "ḍ"])
@pytest.mark.parametrize("repeats", [1, 2**19])  # beyond what chardet is shown
def test_one_foreign_word_in_utf_8_is_read(tmp_path, word, repeats):
    text = f"{'A plain line, of which there are many. ' * repeats}\n" + f"What does {word} mean?\n"
    (tmp_path / "d.txt").write_bytes(text.encode())
    assert "".join(plain_text.lines(tmp_path / "d.txt")) == text


@pytest.mark.parametrize("word", ["π", "café", "Größe", "€5"])
@pytest.mark.parametrize("stray", [b"\x80", b"\x92", b"\xe9"])
def test_a_stray_byte_does_not_garble_the_rest(tmp_path, word, stray):
    text = "A plain line, of which there are many.\n" * 30 + f"What does {word} mean?\n"
    (tmp_path / "d.txt").write_bytes(text.encode() + b"It" + stray + b"s so.\n")
    with pytest.raises(UserError, match="line 32: this is not text in UTF-8"):
        read(tmp_path / "d.txt")
