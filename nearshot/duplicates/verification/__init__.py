"""Classification of a photo pair, the cache of its results, and the user's overrides."""
