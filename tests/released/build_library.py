"""Write `library.tar.xz`: a library of commit 19b3a5b, with its photos and an exported head.

This script records how the archive was made. It runs only against that commit, and the archive must
never be rebuilt with newer code:

    git worktree add /tmp/released 19b3a5b
    cd /tmp && PYTHONPATH=/tmp/released python REPOSITORY/tests/released/build_library.py
"""

import csv
import os
import shutil
import tarfile
from importlib import import_module
from pathlib import Path
from unittest import mock

import transformers
from PIL import Image

from nearshot import Library

BUILD_ROOT = Path("/tmp/nearshot-fixture")
ARCHIVE_PATH = Path(__file__).with_name("library.tar.xz")
FIRST_MTIME = 1_600_000_000

# Modules of the released commit. They need not exist in the current tree.
networks = import_module("nearshot.trainer.networks")
scenes = import_module("tests.duplicates.scenes")
tints = import_module("tests.trainer.tints")
tiny = import_module("tests.tiny")


def write_photos() -> None:
    tints.write_classes(BUILD_ROOT / "training", each=24)
    tints.write_classes(BUILD_ROOT / "photos/colors", each=4, first=1000)

    album = BUILD_ROOT / "photos/album"
    harbor, forest, market = map(scenes.scene, range(3))
    scenes.save(album / "harbor.jpg", harbor, taken="2021:06:05 12:00:00", rating=4)
    scenes.save(album / "forest.jpg", forest)
    scenes.save(album / "forest-small.jpg", scenes.scaled(forest, 0.6), quality=85)
    scenes.save(album / "forest-crop.jpg", forest.crop((40, 30, 290, 220)))
    scenes.save(album / "market.jpg", market)
    shutil.copyfile(album / "harbor.jpg", album / "harbor copy.jpg")
    exif = Image.Exif()
    exif[272] = "Зенит 12"  # the camera model
    scenes.scene(3).save(album / "café.jpg", quality=80, exif=exif)
    (album / "broken.jpg").write_bytes(b"not an image")
    scenes.save(album / "private/excluded.jpg", scenes.scene(4, (64, 48)))

    downloads = BUILD_ROOT / "photos/downloads"
    scenes.save(downloads / "market-small.jpg", scenes.scaled(market, 0.6), quality=85)
    shutil.copyfile(album / "market.jpg", downloads / "market (1).jpg")

    for index, path in enumerate(sorted(BUILD_ROOT.rglob("*.*"))):
        os.utime(path, (FIRST_MTIME + 86_400 * index,) * 2)


def write_label_files() -> None:
    paths = sorted(path.relative_to(BUILD_ROOT) for path in BUILD_ROOT.glob("photos/colors/*/*"))
    with open(BUILD_ROOT / "captions.csv", "w", newline="") as stream:
        rows = [(path, f"a {path.parent.name} square") for path in paths]
        csv.writer(stream).writerows([("image", "caption"), *rows])
    with open(BUILD_ROOT / "pairs.csv", "w", newline="") as stream:
        rows = [(a, b, int(a.parent == b.parent)) for a in paths[::2] for b in paths[1::2]]
        csv.writer(stream).writerows([("a", "b", "same"), *rows])


def create_narrow_resnet():
    """The released scratch architecture with fewer channels: 20 kB of weights instead of 1.3 MB."""
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    return networks.Towers(transformers.ResNetModel(config), networks.preprocessor(64))


def write_library() -> None:
    photos = BUILD_ROOT / "photos"
    album, colors = photos / "album", photos / "colors"
    model_directory = BUILD_ROOT / "tiny-siglip"
    model_directory.mkdir()
    tiny.make_siglip(model_directory)
    with Library(BUILD_ROOT / "library", device="cpu") as library:
        library.index(photos, model=model_directory, exclude=["private"])

        with mock.patch.object(networks, "small_resnet", create_narrow_resnet):
            scratch = library.train(
                unlabelled=BUILD_ROOT / "training", scratch=True, epochs=2, batch_size=16
            )
        library.use_model(scratch.model)  # stores its vectors
        library.rollback()

        head = library.train(folders=BUILD_ROOT / "training")
        assert head.promoted, head.reason
        library.export_model(head.model, BUILD_ROOT / "exported-head")

        library.mark("our harbor", right=[album / "harbor.jpg"], wrong=[album / "forest.jpg"])
        library.mark("café", right=[album / "café.jpg"])
        red_paths = sorted((colors / "red").iterdir())
        library.mark_pair(red_paths[0], red_paths[1], same=True)
        library.mark_pair(album / "harbor.jpg", album / "market.jpg", same=False)

        groups = library.duplicates(keep_in=album)
        plan = library.plan_removal(groups, folders=[photos / "downloads"], keep_in=album)
        outcome = library.remove(plan, move_to=BUILD_ROOT / "removed")
        assert len(outcome.moved) == 2, outcome
        library.index()
        library.duplicates()
        library.search("red")
    shutil.rmtree(model_directory)


def clear_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main() -> None:
    BUILD_ROOT.mkdir()
    write_photos()
    write_label_files()
    write_library()
    with tarfile.open(ARCHIVE_PATH, "w:xz", preset=9) as archive:
        for path in sorted(BUILD_ROOT.iterdir()):
            archive.add(path, path.name, filter=clear_owner)


if __name__ == "__main__":
    main()
