"""Selects the few provisional photos that a search embeds exactly before it answers."""

from collections.abc import Callable, Iterable, Mapping

MAX_SHORTLIST_SIZE = 40
"""The most photos that one search call embeds, however many queries it has."""

type RankedCandidates = Iterable[Mapping[int, int]]
"""For each query, the rank of each of its provisional hits, by photo id."""


def refine_shortlist(
    rank_candidates: Callable[[int], RankedCandidates],
    refine_photos: Callable[[list[int]], object],
    limit: int,
) -> None:
    """Refine the best provisional hits, until the top `limit` are exact or the shortlist is full.

    The first round looks deeper than `limit`, because the exact model may rank those photos higher.
    Later rounds cover only photos that have risen into the top `limit`.

    Args:
        rank_candidates: Ranks the current vectors, given the number of hits per query.
        refine_photos: Replaces the provisional vectors of the given photo ids, where it can.
        limit: The number of hits per query that the search returns.
    """
    attempted_ids: set[int] = set()
    hit_count = max(limit, MAX_SHORTLIST_SIZE)
    while len(attempted_ids) < MAX_SHORTLIST_SIZE:
        best_ranks: dict[int, int] = {}
        for ranks_by_photo in rank_candidates(hit_count):
            for photo_id, rank in ranks_by_photo.items():
                best_ranks[photo_id] = min(rank, best_ranks.get(photo_id, rank))
        ranked_ids = sorted(best_ranks, key=best_ranks.__getitem__)
        new_ids = [photo_id for photo_id in ranked_ids if photo_id not in attempted_ids]
        if not new_ids:
            return
        shortlist = new_ids[: MAX_SHORTLIST_SIZE - len(attempted_ids)]
        refine_photos(shortlist)
        attempted_ids.update(shortlist)
        hit_count = limit
