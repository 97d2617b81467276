"""Detect an edited file by its name or its software tag."""

import os
import re
import unicodedata

# Programs that change an image on purpose. Resizers, converters, viewers and taggers are absent
# (ImageMagick, libvips, IrfanView, XnView, FastStone, Picasa, digiKam, ExifTool, Adobe Bridge).
_EDITOR_PATTERN = re.compile(
    r"photoshop(?! elements organizer)|lightroom|camera raw|\bgimp|darktable|rawtherapee|krita"
    r"|capture one|capture nx|nx studio|digital photo professional|silkypix|aperture|affinity"
    r"|pixelmator|photomator|snapseed|paint|luminar|aurora hdr|photomatix|\bdxo|\bon1\b|topaz"
    r"|instagram|vsco|facetune|faceapp|meitu|美图|beautyplus|airbrush|remini|picsart|pixlr|polarr"
    r"|photopea|photoscape|photodirector|photoroom|\bfotor|\bcanva\b|darkroom|afterlight"
    r"|portraitpro|retouch|photo ?edit|image ?edit|\beditor\b|\bedited\b",
    re.IGNORECASE,
)

# Suffixes of Google Photos in each language, and those of Lightroom and other editors.
_EDIT_WORDS = (
    r"edit(?:ed|s)?|retouch(?:ed)?|enhanced|effects|bearbeitet|modifié|retouchée?|modificat[oa]"
    r"|editad[oa]|editat|bewerkt|edytowan[ey]|redigera[dt]|rediger(?:et|t)|muokattu|upraveno"
    r"|upravené|szerkesztett|düzenlendi|diedit|измен[её]н(?:о|ный)|отредактировано|змінено"
    r"|επεξεργασμένο"
)
_EDIT_NAME_PATTERN = re.compile(
    rf"(?<![^\W\d_])(?:{_EDIT_WORDS})(?![^\W\d_])"  # not adjacent to another letter
    r"|編集済み|已编辑|已編輯|已修改|수정됨|편집됨"
    r"|^img_e\d{4}|^(?-i:[A-Z]{4}E)\d{4}(?!\d)"  # iOS
    r"|^(?:snapseed|picsart|facetune|psx_\d|lrm_export)",
    re.IGNORECASE,
)


def is_editor_software(software: str | None) -> bool:
    """Return whether `software` names an image editor, not a resizer, converter or tagger."""
    return bool(_EDITOR_PATTERN.search(software or ""))


def has_edit_name(path: str) -> bool:
    """Return whether the file name in `path` marks an edit, as in `a-edited.jpg` or `IMG_E0001`."""
    stem = os.path.splitext(os.path.basename(path))[0]
    return bool(_EDIT_NAME_PATTERN.search(unicodedata.normalize("NFC", stem)))
