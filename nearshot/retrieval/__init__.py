"""Query construction, ranking, and the metrics that evaluate a ranking."""
