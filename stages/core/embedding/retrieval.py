"""Reads retrieval cases: from a manifest, or from a folder laid out as FashionIQ is."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stages.core import paths
from stages.core.data.readers import cells, json_rows, plain_text, records
from stages.core.embedding import columns
from stages.core.errors import UserError

_TARGETS = ("target", "target_image")
_NAME_COLUMNS = (
    "Give each row a `query` (text), an `image` if the query is composed, "
    "and a `target` (text) or a `target_image`."
)
_PICTURES = (".png", ".jpg", ".jpeg")


@dataclass(frozen=True)
class Query:
    """Captions, perhaps with an image that they modify, and what they should find."""

    captions: list[str]  # Their embeddings are summed.
    image: str | None
    targets: list[int]  # in the gallery; any of them is a hit


@dataclass(frozen=True)
class Search:
    """Queries and their gallery. An image is named by its path from the pipeline's folder."""

    name: str
    of_images: bool  # whether the gallery's items are images
    gallery: list[str]
    queries: list[Query] = field(default_factory=list)
    subject: str = "image"  # for the prompt of composed queries

    def images(self) -> list[str]:
        """Returns the paths of the images in the gallery and in the queries."""
        asked = [query.image for query in self.queries if query.image]
        return [*(self.gallery if self.of_images else ()), *asked]

    def skipped(self) -> list[list[int]]:
        """Returns where the gallery has each query's own text, unless that is a right answer."""
        numbers = {} if self.of_images else {text: n for n, text in enumerate(self.gallery)}
        return [
            sorted({numbers[text] for text in query.captions if text in numbers} - {*query.targets})
            for query in self.queries
        ]


def read(name: str, split: str) -> tuple[list[Search], list[str]]:
    """Returns the searches, and the files that describe them."""
    path = paths.locate(name)
    if path.is_dir():
        return _fashioniq(Path(name), split)
    if not path.is_file() or plain_text.suffix(path) not in records.STRUCTURED:
        raise UserError(
            f"evaluate.retrieval: {name} is no FashionIQ folder, and no JSON, CSV or Parquet file. "
            "Name one, or leave it empty."
        )
    return _manifest(Path(name)), [name]


def _manifest(file: Path) -> list[Search]:
    """A row without a query only adds to a gallery, and so does one that is not relevant."""
    galleries: dict[bool, dict[str, int]] = {False: {}, True: {}}
    asked: defaultdict[tuple[str, bool], dict[Any, list[int]]] = defaultdict(dict)
    note = cells.once(str(file))
    for where, value in records.read(paths.locate(str(file)), _has_target, _NAME_COLUMNS):
        if not (row := columns.filled(value, where, _NAME_COLUMNS)):
            continue
        captions, texts, pictures = (columns.texts(row.get(k), where) for k in ("query", *_TARGETS))
        image = columns.text(row.get("image"), "image", where)
        if bool(texts) == bool(pictures) or (image and not (captions and pictures)):
            raise UserError(f"{where}: the row fits no kind of query. {_NAME_COLUMNS}")
        is_relevant = columns.take_relevance(row, (*columns.RELEVANCE, *columns.SCORES), where)
        cells.note_unused(row, ("query", "image", *_TARGETS), note)
        gallery = galleries[bool(pictures)]
        items = texts or [_image(file.parent, [picture], where) for picture in pictures]
        targets = [gallery.setdefault(item, len(gallery)) for item in items]
        kind = "composed" if image else "text_to_image" if pictures else "text_to_text"
        if captions and is_relevant:
            key = tuple(captions), _image(file.parent, [image], where) if image else None
            asked[kind, bool(pictures)].setdefault(key, []).extend(targets)
    if not asked:
        raise UserError(f"{file} holds no query with a right answer. {_NAME_COLUMNS}")
    return [
        Search(
            kind,
            of_images,
            list(galleries[of_images]),
            [
                Query(list(captions), image, list(dict.fromkeys(targets)))
                for (captions, image), targets in queries.items()
            ],
        )
        for (kind, of_images), queries in asked.items()
    ]


def _has_target(names: set[str]) -> bool:
    return not names.isdisjoint(_TARGETS)


def _fashioniq(folder: Path, split: str) -> tuple[list[Search], list[str]]:
    searches, files = [], []
    for captions in sorted(paths.locate(str(folder)).glob(f"captions/cap.*.{split}.json")):
        category = captions.name.split(".")[1]
        listing = folder / f"image_splits/split.{category}.{split}.json"
        if not paths.locate(str(listing)).is_file():
            raise UserError(f"{listing} is missing. Copy it from FashionIQ's repository.")
        files += [str(folder / "captions" / captions.name), str(listing)]

        def image(name: Any, where: str) -> str:
            endings = [f"{cells.text(name, where)}{ending}" for ending in _PICTURES]
            return _image(folder / "images", endings, where)

        listed = json_rows.rows(paths.locate(str(listing)))
        names = dict.fromkeys(image(name, where) for where, name in listed)
        gallery = {name: number for number, name in enumerate(names)}
        queries = []
        for where, row in json_rows.rows(captions):
            whole = isinstance(row, dict) and row.keys() >= {"target", "candidate", "captions"}
            if not whole or not (texts := columns.texts(row["captions"], where)):
                raise UserError(
                    f"{where}: the row needs a target, a candidate and captions. FashionIQ's test "
                    "split has no targets: set evaluate.fashioniq_split to val."
                )
            target = gallery.setdefault(image(row["target"], where), len(gallery))
            queries.append(Query(texts, image(row["candidate"], where), [target]))
        if queries:
            searches.append(Search(category, True, list(gallery), queries, category))
    if not searches:
        raise UserError(
            f"evaluate.retrieval: {folder} has no query in captions/cap.*.{split}.json. "
            "Name FashionIQ's folder, or a manifest."
        )
    return searches, files


def _image(folder: Path, choices: list[str], where: str) -> str:
    names = [os.path.normpath(folder / choice.replace("\\", "/")) for choice in choices]
    if existing := next((name for name in names if paths.locate(name).is_file()), None):
        return existing
    raise UserError(f"{where}: the image {names[0]} is missing. Add it, or delete the row.")
