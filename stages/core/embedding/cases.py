"""All that an embedding model is scored on, as one artifact."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image
from pydantic import TypeAdapter

from stages.core import paths
from stages.core.embedding.embedder import as_rgb
from stages.core.embedding.retrieval import Search
from stages.core.embedding.triplets import Triplet
from stages.core.errors import UserError, first_line
from stages.core.pipeline import artifacts

T = TypeVar("T")
_FILE = "cases.json"


@dataclass(frozen=True)
class Cases:
    """Scored pairs, triplets and searches."""

    pairs: list[tuple[str, str, float]] = field(default_factory=list)
    triplets: list[Triplet] = field(default_factory=list)
    searches: list[Search] = field(default_factory=list)
    centre: bool = False

    def images(self) -> list[str]:
        """Returns the path of each image that a search uses, once."""
        return list(dict.fromkeys(name for search in self.searches for name in search.images()))


def write(folder: Path, cases: Cases, digests: dict[str, str], **notes: Any) -> None:
    """Stores the cases. Images stay where they are; their `digests` make this change with them."""
    artifacts.write_record(folder / _FILE, **asdict(cases))
    artifacts.write_manifest(folder, images={n: digests[n] for n in cases.images()}, **notes)


def read(folder: Path) -> Cases:
    """Returns the cases that `write` stored."""
    artifacts.read_manifest(folder)
    return TypeAdapter(Cases).validate_python(artifacts.read_record(folder / _FILE))


def require_readable(images: list[str]) -> None:
    """Refuses the first image that cannot be embedded."""
    for name in images:
        try:
            with Image.open(paths.locate(name)) as image:
                as_rgb(image)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise UserError(
                f"the image {name} is broken ({first_line(error)}). Replace it, or remove its rows."
            ) from error


def fewer(cases: Cases, count: int) -> Cases:
    """Returns `count` of each kind, evenly spread. A gallery keeps their targets and more."""
    if not count:
        return Cases()
    searches = []
    for search in cases.searches:
        queries = _spread(search.queries, count)
        targets = {target for query in queries for target in query.targets}
        kept = sorted(targets.union(_spread(list(range(len(search.gallery))), count)))
        moved = [replace(q, targets=[kept.index(t) for t in q.targets]) for q in queries]
        searches.append(replace(search, gallery=[search.gallery[n] for n in kept], queries=moved))
    return Cases(
        _spread(cases.pairs, count), _spread(cases.triplets, count), searches, cases.centre
    )


def _spread(items: list[T], count: int) -> list[T]:
    return items[:: max(1, len(items) // count)][:count]
