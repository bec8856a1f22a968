"""Scores an embedder: Spearman on pairs, accuracy on triplets, and recall in searches."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.core import paths
from stages.core.embedding.cases import Cases, read
from stages.core.embedding.embedder import Embedder, Vectors
from stages.core.embedding.prompt_tokens import refusing_long_texts
from stages.core.embedding.retrieval import Search
from stages.core.embedding.scores import Details, spearman
from stages.core.errors import UserError
from stages.core.pipeline import artifacts

DEPTHS = (1, 10, 50)


def evaluate(
    folder: Path,
    embedder: Embedder,
    source: Path,
    batch_size: int,
    step: int | None = None,
    **more: float,
) -> None:
    """Scores `embedder` on the cases in `source`, and writes the outcomes to `folder`.

    `step` is the one after which its adapter was kept.
    """
    cases = read(source)
    details = outcomes(embedder, cases, batch_size)
    metrics = {key: round(value, 6) for key, value in (summary(details, cases) | more).items()}
    artifacts.write_record(folder / paths.DETAILS, **details)
    artifacts.write_manifest(folder, metrics=metrics, step=step)
    print(", ".join(f"{key} {value:.4g}" for key, value in metrics.items()))


@refusing_long_texts("the files that `evaluate` names")
def outcomes(embedder: Embedder, cases: Cases, batch_size: int) -> Details:
    """Returns each case's cosine, margin or rank. A language model skips searches for images."""
    searches = [s for s in cases.searches if embedder.prompter.sees or not s.of_images]
    texts = [text for row in cases.pairs for text in row[:2]]
    texts += [text for row in cases.triplets for text in row]
    for search in searches:
        texts += [text for query in search.queries if not query.image for text in query.captions]
        texts += [] if search.of_images else search.gallery
    texts = list(dict.fromkeys(texts))
    said = dict(zip(texts, _finite(embedder.texts(texts, batch_size)), strict=True))
    images = list(dict.fromkeys(name for s in searches if s.of_images for name in s.gallery))
    seen = dict(zip(images, _finite(embedder.images([*map(paths.locate, images)])), strict=True))

    def cosine(first: str, second: str) -> float:
        return round(float(said[first] @ said[second]), 7)

    ranks = {}
    for search in searches:
        gallery = np.stack([(seen if search.of_images else said)[item] for item in search.gallery])
        queries = _queries(embedder, search, said)
        if cases.centre and search.of_images:
            queries, gallery = centred(queries), centred(gallery)
        targets = [query.targets for query in search.queries]
        ranks[search.name] = target_ranks(queries, gallery, targets, search.skipped())
    return {
        "cosines": [cosine(first, second) for first, second, _ in cases.pairs],
        "scores": [score for *_, score in cases.pairs],
        "margins": [round(cosine(a, p) - cosine(a, n), 7) for a, p, n in cases.triplets],
        "ranks": ranks,
        "chance": _chance(cases, searches),
    }


def _chance(cases: Cases, searches: list[Search]) -> dict[str, tuple[float, int]]:
    """Returns what random vectors would score, and on how many cases that differ."""
    chance = {}
    if cases.pairs:
        chance["spearman"] = 0.0, len({frozenset(pair[:2]) for pair in cases.pairs})
    if cases.triplets:
        chance["accuracy"] = 0.5, len({row[:2] for row in cases.triplets})
    for search in searches:
        shares = [
            len(query.targets) / (len(search.gallery) - len(skipped))
            for query, skipped in zip(search.queries, search.skipped(), strict=True)
        ]
        chance[f"{search.name}_recall_at_1"] = statistics.fmean(shares), len(shares)
    return chance


def summary(details: Details, cases: Cases) -> dict[str, float]:
    """Returns Spearman, accuracy and recalls, for the kinds of case that there are."""
    scores = {}
    if cases.pairs:
        scores["spearman"] = spearman(details["cosines"], details["scores"])
    if cases.triplets:
        scores["accuracy"] = statistics.fmean(margin > 0 for margin in details["margins"])
    for name, ranks in details["ranks"].items():
        scores |= {f"{name}_recall_at_{k}": statistics.fmean(r <= k for r in ranks) for k in DEPTHS}
    # FashionIQ is reported as the mean of its categories.
    categories = [s.name for s in cases.searches if s.subject == s.name]
    categories = [name for name in categories if name in details["ranks"]]
    for k in DEPTHS if categories else ():
        each = (scores[f"{name}_recall_at_{k}"] for name in categories)
        scores[f"composed_recall_at_{k}"] = statistics.fmean(each)
    return scores


def target_ranks(
    queries: Vectors,
    gallery: Vectors,
    targets: list[list[int]],
    skipped: list[list[int]] | None = None,
) -> list[int]:
    """Returns where each query ranks its best target, from 1. A tie counts against it."""
    ranks = []
    for query, right, unranked in zip(
        queries, targets, skipped or [[]] * len(targets), strict=True
    ):
        products = gallery @ query
        ranks.append(
            1 + int((np.delete(products, right + unranked) >= products[right].max()).sum())
        )
    return ranks


def centred(vectors: Vectors) -> Vectors:
    """Returns unit vectors without their common mean, which differs for texts and images."""
    if len(vectors) == 1:
        return vectors
    apart = vectors - vectors.mean(0)
    return np.asarray(apart / np.linalg.norm(apart, axis=1, keepdims=True).clip(1e-12))


def _queries(embedder: Embedder, search: Search, said: dict[str, NDArray[Any]]) -> Vectors:
    sums = []
    for query in search.queries:
        if query.image:
            pictures = [paths.locate(query.image)] * len(query.captions)
            sums.append(_finite(embedder.images(pictures, query.captions, search.subject)).sum(0))
        else:
            sums.append(np.sum([said[caption] for caption in query.captions], axis=0))
    return np.stack([total / np.linalg.norm(total) for total in sums])


def _finite(vectors: Vectors) -> Vectors:
    if not np.isfinite(vectors).all():
        raise UserError("an embedding is not finite. Set runtime.dtype to fp32, or lower lr.")
    return vectors
