"""Connected components of the graph of linked photos.

A component only limits which pairs are compared. Links are not transitive, so `grouping` verifies
every member of a group against its keeper.
"""

from collections.abc import Iterable, Sequence

from nearshot.duplicates.types import Kind

LEVELS = (Kind.COPY, Kind.EDIT, Kind.SIMILAR)


class DisjointSets:
    """One union-find structure (weighted quick-find) over photo ids for each of `LEVELS`."""

    def __init__(self) -> None:
        # All photos of a component map to the same list object.
        self._components: dict[str, dict[int, list[int]]] = {level: {} for level in LEVELS}
        self._components_from_level: dict[str, list[dict[int, list[int]]]] = {}
        for index, level in enumerate(LEVELS):
            self._components_from_level[level] = [self._components[x] for x in LEVELS[index:]]

    def add_link(self, photo_id_a: int, photo_id_b: int, level: str) -> None:
        """Merge the components of two photos at `level` and at all looser levels."""
        for components in self._components_from_level[level]:
            larger = components.setdefault(photo_id_a, [photo_id_a])
            smaller = components.setdefault(photo_id_b, [photo_id_b])
            if larger is smaller:
                return
            if len(larger) < len(smaller):
                larger, smaller = smaller, larger
            larger += smaller
            components.update(dict.fromkeys(smaller, larger))

    def get_component(self, photo_id: int, level: Kind) -> Sequence[int]:
        """Return the ids in the photo's component, including `photo_id`."""
        return self._components[level].get(photo_id) or [photo_id]

    def get_representative(self, photo_id: int, level: Kind) -> int:
        """Return the id that identifies the photo's component until the next `add_link`."""
        return self.get_component(photo_id, level)[0]

    def get_closest_shared_level(self, photo_id_a: int, photo_id_b: int) -> Kind | None:
        """Return the closest level at which two photos share a component, or None."""
        for level in LEVELS:
            representative = self.get_representative(photo_id_a, level)
            if representative == self.get_representative(photo_id_b, level):
                return level
        return None

    def get_linked_photo_ids(self, level: Kind) -> Iterable[int]:
        """Return the ids of the photos that have a link at `level` or a closer one."""
        return self._components[level].keys()
