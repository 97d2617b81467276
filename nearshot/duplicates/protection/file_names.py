"""Tell a file name that a person wrote from one that a camera or a program generated."""

import os
import re
import unicodedata

from nearshot.paths import fold_name

MIN_PHRASE_WORDS = 2
"""From this word count on, a name is a description even beside another name that a person chose."""

_COPY_WORDS = """
    copy copie copia cópia kopie kopia kopi kopio kopya másolat копия копія αντίγραφο עותק نسخة
    のコピー コピー 副本 拷贝 拷貝 複製 복사본 사본 สำเนา duplicate dup dupe
"""
_SOURCE_WORDS = """
    img image images imagen imagem immagine bild afbeelding photo photos foto pic pict picture
    mvimg pano burst cover portrait night raw hdr motion dji gopro dcim win wechat mmexport
    whatsapp signal telegram messenger facebook instagram snapchat received download downloaded
    attachment unnamed untitled unknown file name new scan scanned screen shot screenshot capture
    écran captura pantalla tela bildschirmfoto schermata schermafbeelding zrzut ekranu снимок экрана
    изображение фото スクリーンショット 画像 写真 屏幕截图 截屏 截图 微信图片 图片 照片
    스크린샷 사진 kakaotalk fullsizerender full render chrome safari firefox android com
"""
_PROCESSING_WORDS = """
    original orig source edit edited export exported convert converted resize resized scaled shrunk
    reduced downscaled compressed recompressed resaved saved reencoded optimized optimised stripped
    small smaller medium large larger big tiny half quarter thumb thumbnail preview low high res
    lowres size quality web mail email emailed sent share shared upload uploaded backup
    temp tmp old final version same plain spare twin jpg jpeg png webp heic avif tif tiff srgb
    resampled downsized downsampled upscaled reduce compress optimize minified mini hires
    highres midres fullres fullsize output out processed bak
"""
# Programs that append their name to the files that they write.
_TOOL_WORDS = """
    mogrify magick imagemagick irfanview xnview xnconvert faststone squoosh squooshed tinypng
    tinyjpg tinified imageoptim jpegmini mozjpeg guetzli caesium iloveimg ezgif instax
"""
_FUNCTION_WORDS = "the and with for from von van del des alle las"
_GENERIC_WORDS = frozenset(
    (_COPY_WORDS + _SOURCE_WORDS + _PROCESSING_WORDS + _TOOL_WORDS + _FUNCTION_WORDS).split()
)

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: two characters can be a word, often unspaced.
_DENSE_SCRIPT = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+"
)
_DENSE_GENERIC_WORDS = re.compile(
    "|".join(sorted(filter(_DENSE_SCRIPT.match, _GENERIC_WORDS), key=len, reverse=True))
)
_GENERATED_ID = re.compile(
    r"""(?<![A-Za-z\d]) (
        [A-Z_][A-Z\d_]{3} (?!19|20[0-3]) \d{4}  # DCF, as in GOPR0001, unless it ends with a year
      | (?=[A-Fa-f-]*\d) [A-Fa-f\d]{8,} (-[A-Fa-f\d]{4,})*  # a hash or a UUID
      | [A-Za-z]* (\d+[A-Za-z]+){2,} \d*        # letters and digits in alternation
    ) (?![A-Za-z\d])""",
    re.VERBOSE,
)
_COPY_NUMBER = re.compile(r"\(\d{1,3}\)$")
_SIZE_SUFFIX = re.compile(r"(?<![A-Za-z])(min|max)(?![A-Za-z])")  # capitalized, Max is a name
# Programs add a time or a counter, so a person wrote a name that is only a date.
_DATE_STEM = re.compile(r"((?:18|19|20)\d\d(?:[-_. ]\d\d){1,2})(?: ?\(\d{1,3}\))?")


def extract_descriptive_words(path: str) -> set[str]:
    """Return the case-folded words of a file's stem, without IDs, numbers and generic words."""
    date_match = _DATE_STEM.fullmatch(_get_stem(path))
    if date_match:
        return {re.sub(r"\D", "-", date_match[1])}
    stem = _SIZE_SUFFIX.sub(" ", _GENERATED_ID.sub(" ", _get_stem(path)))
    stem = _DENSE_GENERIC_WORDS.sub(" ", stem)
    words = set()
    for run in _DENSE_SCRIPT.findall(stem):
        for start in range(0, len(run) - 1, 2):
            words.add(run[start : start + 2])
    for token in _split_words(_DENSE_SCRIPT.sub(" ", stem)):
        if fold_name(token) in _GENERIC_WORDS:
            continue
        for word in re.sub(r"(?<=[a-z])(?=[A-Z])", " ", token).lower().split():
            is_abbreviation = word.isascii() and not re.search("[aeiouy]", word)
            if len(word) >= 3 and not is_abbreviation and word not in _GENERIC_WORDS:
                words.add(word)
    return words


def is_generated_name(path: str) -> bool:
    """Return whether the name is a counter, date, ID or default name with no descriptive word."""
    if extract_descriptive_words(path):
        return False
    stem = _get_stem(path)
    if re.search(r"\d{3}", stem) or _GENERATED_ID.search(stem) or has_copy_marker(path):
        return True
    return not set(_split_words(fold_name(stem))).isdisjoint(_SOURCE_WORDS.split())


def has_copy_marker(path: str) -> bool:
    """Return whether the name is marked as a copy, as in "Copy of a.jpg" or "a (1).jpg"."""
    stem = fold_name(_get_stem(path))
    if _COPY_NUMBER.search(stem):
        return True
    copy_words = tuple(_COPY_WORDS.split())
    for token in _split_words(stem):
        if token in copy_words or (_DENSE_SCRIPT.search(token) and token.endswith(copy_words)):
            return True
    return False


def is_derived_name(path: str, source_path: str) -> bool:
    """Return whether the stem of `path` is that of `source_path` plus a separated suffix."""
    stem, source_stem = fold_name(_get_stem(path)), fold_name(_get_stem(source_path))
    suffix = stem.removeprefix(source_stem)
    return stem.startswith(source_stem) and bool(suffix) and not suffix[0].isalnum()


def would_lose_description(path: str, keeper_path: str) -> bool:
    """Return whether the name of `path` describes the photo in words that `keeper_path` lacks."""
    words, keeper_words = extract_descriptive_words(path), extract_descriptive_words(keeper_path)
    lost_words = words - keeper_words
    if not lost_words:
        return False
    if len(lost_words) >= MIN_PHRASE_WORDS or is_generated_name(keeper_path):
        return True
    has_all_keeper_words = bool(keeper_words) and keeper_words <= words
    if has_all_keeper_words or is_derived_name(path, keeper_path):
        return True  # The lost word was added to the keeper's name.
    # Beside an unrelated name, only a capitalized word counts: it may name a person or a place.
    tokens = _split_words(_get_stem(path))
    return any(token.istitle() and token.lower() in lost_words for token in tokens)


def _get_stem(path: str) -> str:
    return unicodedata.normalize("NFKC", os.path.splitext(os.path.basename(path))[0])


def _split_words(text: str) -> list[str]:
    """Split at all but letters and combining marks, which Indic scripts use as vowels."""
    letters = (char if unicodedata.category(char)[0] in "LM" else " " for char in text)
    return "".join(letters).split()
