"""Reads retrieval cases: from a manifest, or from a folder laid out as FashionIQ is."""

import contextlib
import json
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stages.core import paths
from stages.core.embedding import triplets
from stages.core.errors import UserError
from stages.core.files import json_rows, plain_text, records
from stages.core.reading import cells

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
    """A row without a query only adds to a gallery."""
    galleries: dict[bool, dict[str, int]] = {False: {}, True: {}}
    asked: defaultdict[tuple[str, bool], dict[Any, list[int]]] = defaultdict(dict)
    for where, value in records.read(paths.locate(str(file)), _has_target, _NAME_COLUMNS):
        if not (row := triplets.filled(value, where, _NAME_COLUMNS)):
            continue
        text, picture, image = (cells.text(row.get(k), where).strip() for k in (*_TARGETS, "image"))
        captions = _captions(row.get("query"), where)
        if bool(text) == bool(picture) or (image and not (captions and picture)):
            raise UserError(f"{where}: the row fits no kind of query. {_NAME_COLUMNS}")
        gallery = galleries[bool(picture)]
        target = gallery.setdefault(text or _image(file.parent, [picture], where), len(gallery))
        kind = "composed" if image else "text_to_image" if picture else "text_to_text"
        if captions:
            key = tuple(captions), _image(file.parent, [image], where) if image else None
            asked[kind, bool(picture)].setdefault(key, []).append(target)
    if not asked:
        raise UserError(f"{file} holds no query. {_NAME_COLUMNS}")
    return [
        Search(
            kind,
            of_images,
            list(galleries[of_images]),
            [Query(list(c), i, t) for (c, i), t in queries.items()],
        )
        for (kind, of_images), queries in asked.items()
    ]


def _has_target(names: set[str]) -> bool:
    return not names.isdisjoint(_TARGETS)


def _fashioniq(folder: Path, split: str) -> tuple[list[Search], list[str]]:
    found, files = [], []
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
        gallery = {one: n for n, one in enumerate(dict.fromkeys(image(v, w) for w, v in listed))}
        queries = []
        for where, row in json_rows.rows(captions):
            whole = isinstance(row, dict) and row.keys() >= {"target", "candidate", "captions"}
            if not whole or not (texts := _captions(row["captions"], where)):
                raise UserError(
                    f"{where}: the row needs a target, a candidate and captions. FashionIQ's test "
                    "split has no targets: set evaluate.fashioniq_split to val."
                )
            target = gallery.setdefault(image(row["target"], where), len(gallery))
            queries.append(Query(texts, image(row["candidate"], where), [target]))
        if queries:
            found.append(Search(category, True, list(gallery), queries, category))
    if not found:
        raise UserError(
            f"evaluate.retrieval: {folder} has no query in captions/cap.*.{split}.json. "
            "Name FashionIQ's folder, or a manifest."
        )
    return found, files


def _captions(cell: Any, where: str) -> list[str]:
    """In a table, a list of them is a cell of JSON."""
    if isinstance(cell, str) and cell.lstrip().startswith('["'):
        with contextlib.suppress(ValueError):
            cell = json.loads(cell)
    texts = (cells.text(one, where).strip() for one in (cell if isinstance(cell, list) else [cell]))
    return list(filter(None, texts))


def _image(folder: Path, choices: list[str], where: str) -> str:
    names = [os.path.normpath(folder / choice.replace("\\", "/")) for choice in choices]
    if found := next((name for name in names if paths.locate(name).is_file()), None):
        return found
    raise UserError(f"{where}: the image {names[0]} is missing. Add it, or delete the row.")
