"""Reads all that the model is scored on, and picks a part to score while it trains."""

from stages.core import params, paths, running
from stages.core.embedding import cases, retrieval, triplets
from stages.core.embedding.settings import Params
from stages.core.errors import UserError
from stages.core.pipeline import pins

PARAMS = "evaluate"


def main() -> None:
    p = params.load_as(Params)
    settings = p.evaluate
    pinned = {pin.name: pin for pin in pins.read_all(paths.CASES_PLACES)}
    scored = cases.Cases(centre=settings.centre)
    if settings.pairs:
        scored.pairs.extend(triplets.scored_pairs(pinned[settings.pairs]))
        if len({score for *_, score in scored.pairs}) < 2:
            raise UserError(f"{settings.pairs} has no two scores that differ. Add pairs to it.")
    if settings.triplets:
        scored.triplets.extend(
            row for row in triplets.read(pinned[settings.triplets]) if row.negative
        )
        if not scored.triplets:
            raise UserError(f"{settings.triplets} has no row with a negative. Add some to it.")
    if settings.retrieval:
        scored.searches.extend(retrieval.read(settings.retrieval, settings.fashioniq_split)[0])
    cases.require_readable(scored.images())
    digests = {name: pin.version for name, pin in pinned.items()}
    cases.write(paths.CASES, scored, digests)
    interim = cases.fewer(scored, settings.interim_samples)
    cases.write(paths.INTERIM_CASES, interim, digests, every_steps=settings.every_steps)


if __name__ == "__main__":
    running.run(main)
