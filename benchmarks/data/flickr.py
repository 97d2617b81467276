"""The flickr8k captions, subjects that they do and do not mention, and cached text embeddings."""

import csv
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from benchmarks.data.photo_directories import list_flickr_photos
from benchmarks.support.cache import get_or_compute_vectors
from nearshot.arrays import Ids, Scores, Vectors
from nearshot.datasets.labels import read_captions
from nearshot.encoders import checkpoints
from nearshot.encoders.factory import create_encoder
from nearshot.encoders.openvino_backend.cache import ensure_converted

CAPTION_FILE_NAMES = {"English": "captions.csv", "Japanese": "captions_ja.csv"}

# Model-written English words and their Japanese translations. The captions mention every present
# subject, and no absent one.
PRESENT_SUBJECTS = {
    "dog": "犬",
    "child": "子供",
    "bicycle": "自転車",
    "snow": "雪",
    "beach": "砂浜",
    "ball": "ボール",
    "grass": "芝生",
    "skateboard": "スケートボード",
    "pool": "プール",
    "motorcycle": "バイク",
    "crowd": "群衆",
    "boat": "ボート",
    "football": "フットボール",
    "horse": "馬",
    "swing": "ブランコ",
    "surfer": "サーファー",
    "mountain": "山",
    "baby": "赤ちゃん",
    "bird": "鳥",
    "car": "車",
}
ABSENT_SUBJECTS = {
    "giraffe": "キリン",
    "sushi": "寿司",
    "receipt": "レシート",
    "submarine": "潜水艦",
    "microscope": "顕微鏡",
    "spaceship": "宇宙船",
    "panda": "パンダ",
    "penguin": "ペンギン",
    "pineapple": "パイナップル",
    "koala": "コアラ",
    "spreadsheet": "表計算",
    "volcano": "火山",
    "typewriter": "タイプライター",
    "jellyfish": "クラゲ",
    "windmill": "風車",
    "zebra": "シマウマ",
    "refrigerator": "冷蔵庫",
    "cactus": "サボテン",
    "lobster": "ロブスター",
    "tulip": "チューリップ",
}


@dataclass(frozen=True, eq=False)
class FlickrCaptions:
    """The captions in one language.

    Attributes:
        texts: The captions, in file order.
        photo_rows: For each caption, the index of its photo in `list_flickr_photos`.
    """

    texts: list[str]
    photo_rows: Ids

    def select_one_per_photo(self) -> "FlickrCaptions":
        """Return the first caption of each photo."""
        photo_rows, caption_indices = np.unique(self.photo_rows, return_index=True)
        return FlickrCaptions([self.texts[index] for index in caption_indices], photo_rows)


def read_flickr_captions(data_directory: Path, language: str) -> FlickrCaptions:
    """Read the captions in `language`, a key of `CAPTION_FILE_NAMES`."""
    captions = read_captions(data_directory / "flickr8k" / CAPTION_FILE_NAMES[language])
    rows_by_name = {path.name: row for row, path in enumerate(list_flickr_photos(data_directory))}
    return FlickrCaptions(
        texts=[caption.text for caption in captions],
        photo_rows=np.array([rows_by_name[caption.path.name] for caption in captions]),
    )


def read_raw_captions(data_directory: Path) -> list[str]:
    """Read the English captions exactly as the CSV file has them, for use as search queries."""
    path = data_directory / "flickr8k" / CAPTION_FILE_NAMES["English"]
    with path.open(encoding="utf-8", newline="") as file:
        return [row["caption"] for row in csv.DictReader(file)]


def compute_recall_at_1(scores: Scores, expected_photo_rows: Ids) -> float:
    """Return the fraction of captions whose photo ranks first. `scores` is `(captions, photos)`."""
    return float((scores.argmax(axis=1) == expected_photo_rows).mean())


def embed_texts_cached(texts: Iterable[str], work_directory: Path) -> Vectors:
    """Embed `texts` with the default model as converted for this CPU, and cache the result."""
    text_list = list(texts)
    checkpoint = checkpoints.DEFAULT_CHECKPOINT
    texts_hash = xxhash.xxh3_64_hexdigest(repr(text_list).encode())
    return get_or_compute_vectors(
        work_directory / f"{ensure_converted(checkpoint).name}{texts_hash}.npy",
        lambda: create_encoder(checkpoint, "cpu").embed_texts(text_list),
    )
