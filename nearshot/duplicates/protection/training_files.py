"""Find the files that stored training sets refer to."""

import os
from collections.abc import Mapping, Sequence

from nearshot.paths import is_within
from nearshot.store.database import Store
from nearshot.store.file_queries import FileRecord
from nearshot.store.training_sets import list_memberships


def find_training_files(
    store: Store, files_by_photo: Mapping[int, Sequence[FileRecord]]
) -> dict[int, str]:
    """Map the id of each file in `files_by_photo` that a training set refers to, to the set's name.

    A set stores photo ids, not paths. A set that was read from a directory refers to the photo's
    files in that directory. Any other set may name any file of the photo, so all are returned.
    """
    set_names = {}
    for membership in list_memberships(store, files_by_photo.keys()):
        files = files_by_photo[membership.photo_id]
        if membership.source == "folders":
            directory = membership.set_name
            files_in_directory = [
                file for file in files if is_within(os.path.realpath(file.path), directory)
            ]
            # None is inside if the directory is not indexed, or contains links.
            files = files_in_directory or files
        for file in files:
            set_names[file.id] = membership.set_name
    return set_names
