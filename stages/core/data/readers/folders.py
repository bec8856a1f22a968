"""Chooses the data files of a source that is a file or a folder, and names those that it skips."""

import re
from collections import defaultdict
from pathlib import Path

from stages.core.data.readers import plain_text, split_names, unpacking
from stages.core.data.readers.records import STRUCTURED
from stages.core.errors import UserError
from stages.core.pipeline import digests

_PAGES = (".md", ".markdown", ".rst")
_TEXT = (".txt", ".text", ".raw", *_PAGES)
_ABOUT_THE_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict")
_NAMED_AT_MOST = 20


def held_out_splits(path: Path, split: str) -> list[str]:
    """Returns which of test and validation a folder has beside its training data."""
    if not path.is_dir() or split != "train":
        return []
    everything = digests.visible_files(path)
    has_rows = any(plain_text.suffix(file) in STRUCTURED for file in everything)
    usable = [file for file in everything if not _reason_to_skip(file, has_rows, prose=True)]
    splits = split_names.of(_split_names(path, usable, split), split)
    return [name for name in ("test", "validation") if name in splits.values()]


def files(path: Path, split: str = "train", prose: bool = True) -> list[Path]:
    """Returns the files to read, in order. Without `prose`, plain text beside rows is skipped."""
    if not path.is_dir():
        if plain_text.suffix(path) in (".yaml", ".yml"):
            raise UserError(f"{path}: training data is not read from YAML. Save it as JSON Lines.")
        return [path]
    everything = digests.visible_files(path)
    has_rows = any(plain_text.suffix(file) in STRUCTURED for file in everything)
    reasons = {file: _reason_to_skip(file, has_rows, prose) for file in everything}
    if not (usable := [file for file in everything if not reasons[file]]):
        raise UserError(
            f"{path} holds no data. Its files' names must end in one of "
            f"{', '.join(_TEXT + STRUCTURED)}, with or without "
            f"{', '.join(unpacking.COMPRESSIONS)}."
        )
    chosen = split_names.choose(_split_names(path, usable, split), split, str(path))
    elsewhere = f"not of the split {split}"
    skipped = defaultdict(list)
    for file in sorted(set(everything).difference(chosen)):
        skipped[reasons[file] or elsewhere].append(file.relative_to(path).as_posix())
    for reason, names in skipped.items():
        more = f" and {len(names) - _NAMED_AT_MOST:,} more" * (len(names) > _NAMED_AT_MOST)
        print(f"{path}: skipped, as {reason}: {', '.join(names[:_NAMED_AT_MOST])}{more}")
    return chosen


def _reason_to_skip(file: Path, has_rows: bool, prose: bool) -> str | None:
    kind, name = plain_text.suffix(file), file.name.lower()
    if kind not in STRUCTURED + _TEXT:
        return "no known kind of data"
    # `save_to_disk` writes a state, and `map` leaves its results beside the rows that it read.
    saved = (file.parent / "state.json").exists() and (file.parent / "dataset_info.json").exists()
    if saved and (name == "state.json" or name.startswith("cache-")):
        return "only about the data"
    if has_rows and name.partition(".")[0] in _ABOUT_THE_DATA:
        return "only about the data"
    return "plain text" if has_rows and kind in _TEXT and not prose else None


def _split_names(folder: Path, usable: list[Path], split: str) -> dict[Path, list[str]]:
    """Returns the names that may tell each file's split.

    Among documents on other subjects, `training.md` and `dev/` are subjects too. So texts are
    splits only if every file is one, or if they are laid out as a data set is: with `train/` or
    `train.txt`, or with `test.txt` beside a single other file.
    """
    names = {file: _names(file.relative_to(folder)) for file in usable}
    others = [
        file
        for file, part in split_names.of(names, split).items()
        if not part and file.name.lower().partition(".")[0] not in _ABOUT_THE_DATA
    ]
    terse = {"train", *(("test", "valid", "val", "validation") if len(others) == 1 else ())}
    for file in usable:
        is_page = plain_text.suffix(file) in _PAGES
        words = {re.sub(r"[-_]?\d.*", "", name.casefold()) for name in names[file]}
        if (terse & words) - ({file.stem.casefold()} if is_page else set()):
            return names
    if not others or split not in ("train", "validation", "test"):
        return names
    return {file: names[file] if plain_text.suffix(file) in STRUCTURED else [] for file in usable}


def _names(file: Path) -> list[str]:
    """Returns the names that may tell its split. A document called how-to-train.md has none."""
    names = re.split(r"[/.]", file.as_posix())
    if plain_text.suffix(file) in STRUCTURED:
        return names
    return [name for name in names if re.fullmatch(r"[^\W\d_]+([-_]?\d+|-of)*", name)]
