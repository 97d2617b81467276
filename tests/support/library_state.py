"""A library's content and search results, as plain values that tests can compare."""

from nearshot.store import file_queries, photos

REPORT_COUNT_NAMES = ("added", "changed", "moved", "unchanged", "missing", "embedded")


def get_nonzero_counts(report):
    """Return the counts of an `IndexReport` that are not zero, by name."""
    return {name: getattr(report, name) for name in REPORT_COUNT_NAMES if getattr(report, name)}


def get_file_digests(library, offline=False):
    """Return the content digest of each online file, or of each offline one, by path."""
    files = []
    for batch in file_queries.iter_file_batches(library.store):
        files.extend(file for file in batch if file.is_offline == offline)
    photos_by_id = photos.get_photos_by_id(library.store, {file.photo_id for file in files})
    return {file.path: photos_by_id[file.photo_id].digest for file in files}


def get_search_scores(library, text="a red square"):
    """Return the score of each online file for the query `text`, by path."""
    online_paths = get_file_digests(library).keys()
    if not online_paths:
        return {}
    scores = {}
    for hit in library.search(text, limit=10_000):
        for path in map(str, (hit.path, *hit.also)):
            if path in online_paths:
                scores[path] = hit.score
    return scores


def get_hit_names(hits):
    return [hit.path.name for hit in hits]
