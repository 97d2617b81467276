"""The camera filter ignores case and Unicode normalization."""

import unicodedata

from sqlalchemy import update

from nearshot.store import database, schema
from tests.support.images import save_image

PHOTOS_PER_CAMERA = 5
DECOMPOSED_CAMERA = unicodedata.normalize("NFD", "Éclair")
CAMERAS = ["Зенит 12", "Straße  Ω", DECOMPOSED_CAMERA, "ＦＵＪＩ", "50%_off", None]
EXPECTED_CAMERAS_BY_QUERY = {
    "Зенит 12": ["Зенит 12"],
    "ЗЕНИТ": ["Зенит 12"],
    "STRASSE ω": ["Straße  Ω"],
    "éCLAIR": [DECOMPOSED_CAMERA],
    "fuji": ["ＦＵＪＩ"],
    "%_": ["50%_off"],
    "зенит 11": [],
}


def test_cameras_match_caselessly_without_folding_every_photo(library, tmp_path, monkeypatch):
    for seed in range(PHOTOS_PER_CAMERA * len(CAMERAS)):
        save_image(tmp_path / f"photos/{seed}.jpg", seed)
    library.index(tmp_path / "photos")
    with library.store.open_transaction() as connection:
        for camera_index, camera in enumerate(CAMERAS):
            is_selected = schema.photos.c.id % len(CAMERAS) == camera_index
            connection.execute(update(schema.photos).where(is_selected).values(camera=camera))
    for query, expected_cameras in EXPECTED_CAMERAS_BY_QUERY.items():
        for hits in (library.search("a dog", camera=query), library.recent(camera=query)):
            cameras = [library.photo(hit.id).metadata.camera for hit in hits]
            assert cameras == expected_cameras * PHOTOS_PER_CAMERA, query

    folded_texts = []
    fold_text = database._fold_text

    def record_and_fold_text(text):
        folded_texts.append(text)
        return fold_text(text)

    monkeypatch.setattr(database, "_fold_text", record_and_fold_text)
    library.close()  # Only new connections register the recording function.
    library.recent(camera="fuji")
    assert 0 < folded_texts.count("Зенит 12") < PHOTOS_PER_CAMERA
