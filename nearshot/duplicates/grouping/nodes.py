"""The tree form of a duplicate group, and its conversion to the public `Group`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nearshot.duplicates.grouping.keepers import KeeperCandidate, compare_keepers, count_pixels
from nearshot.duplicates.pair_result import PairResult
from nearshot.duplicates.types import Group, Kind, Member
from nearshot.duplicates.verification.pair_marks import PairMarks
from nearshot.store.file_queries import FileRecord
from nearshot.store.photos import PhotoRecord


@dataclass(frozen=True, eq=False)
class GroupNode:
    """A photo and the photos that were verified against it. Copies are leaves."""

    candidate: KeeperCandidate
    children: Sequence[tuple[GroupNode, PairResult]] = ()
    """Each child, with the result of the pair (this photo, the child's photo)."""

    @property
    def photo(self) -> PhotoRecord:
        """The catalog record of the photo at this node."""
        return self.candidate.photo

    def iter_photo_ids(self) -> Iterator[int]:
        """Yield the ids of this photo and of all its descendants."""
        yield self.photo.id
        for child, _ in self.children:
            yield from child.iter_photo_ids()

    def with_children(self, children: Iterable[tuple[GroupNode, PairResult]]) -> GroupNode:
        """Return a node with `children` appended to those of this one."""
        return GroupNode(self.candidate, [*self.children, *children])


def merge_marked_nodes(roots: Iterable[GroupNode], pair_marks: PairMarks) -> list[GroupNode]:
    """Merge the trees of each pair that is marked as the same, unless another mark forbids it."""
    root_by_photo = {photo_id: root for root in roots for photo_id in root.iter_photo_ids()}
    result = PairResult(Kind.EDIT)
    for photo_id_a, photo_id_b in sorted(pair_marks.same_pairs):
        parent, child = root_by_photo.get(photo_id_a), root_by_photo.get(photo_id_b)
        if parent is None or child is None or parent is child:
            continue
        if pair_marks.has_different_pair(parent.iter_photo_ids(), set(child.iter_photo_ids())):
            continue
        if not compare_keepers(parent.candidate, child.candidate, result).prefers_first:
            parent, child = child, parent
        merged = parent.with_children([(child, result)])
        root_by_photo.update(dict.fromkeys(merged.iter_photo_ids(), merged))
    return list(dict.fromkeys(root_by_photo.values()))


def has_duplicates(root: GroupNode) -> bool:
    """Return whether a tree has more than a single file, or than a RAW file and its own JPEG."""
    files = list(root.candidate.files)
    for child, _ in root.children:
        if child.children:
            return True
        files += child.candidate.files
    return len({file.raw_pair_key or file.path for file in files}) > 1


def convert_to_group(root: GroupNode) -> Group:
    """Flatten a tree into a `Group` with one member per file, and explain its keeper."""
    keeper = root.candidate
    reasons = []
    for child, result in root.children:
        decision = compare_keepers(keeper, child.candidate, result)
        reasons.append(decision.reason if decision.prefers_first else "chosen among near equals")
    return Group(
        keep=_create_member(keeper.photo, keeper.files[0]),
        reason=", ".join(dict.fromkeys(reasons or keeper.file_reasons)),
        others=tuple(_iter_duplicates(root)),
    )


def _iter_duplicates(node: GroupNode) -> Iterator[Member]:
    """Yield a member for each file of the subtree except the node's best file, depth first."""
    best_file, *identical_files = node.candidate.files
    parent_path = Path(best_file.path)
    for file in identical_files:
        yield _create_member(node.photo, file, Kind.IDENTICAL, parent_path)
    for child, result in node.children:
        is_richer = result.preference < 0 or count_pixels(child.photo) > count_pixels(node.photo)
        child_files = child.candidate.files
        if result.kind is Kind.COPY:
            # All files of a copy refer to the parent, since the copy itself may be removed.
            for file in child_files:
                yield _create_member(child.photo, file, result.kind, parent_path, is_richer)
        else:
            yield _create_member(child.photo, child_files[0], result.kind, parent_path, is_richer)
            yield from _iter_duplicates(child)


def _create_member(
    photo: PhotoRecord,
    file: FileRecord,
    kind: Kind | None = None,
    parent_path: Path | None = None,
    is_richer: bool = False,
) -> Member:
    return Member(
        file_id=file.id,
        photo_id=photo.id,
        path=Path(file.path),
        size=file.size,
        width=photo.width,
        height=photo.height,
        offline=file.is_offline,
        kind=kind,
        of=parent_path,
        richer=is_richer,
    )
