"""Descriptive, generated and copy-marked file names."""

import pytest

from nearshot.duplicates.protection import file_names


@pytest.mark.parametrize(
    "stem",
    [
        "IMG_4821",
        "DSCF0042",
        "GOPR0042",
        "_MG_1234",
        "P1010042",
        "PXL_20230102_030405678.PORTRAIT",
        "IMG-20200304-WA0012",
        "WhatsApp Image 2020-03-04 at 10.11.12",
        "Screenshot 2020-03-04 at 10.11.12",
        "Снимок экрана 2020-03-04 в 10.11.12",
        "スクリーンショット 2020-03-04",
        "IMG_4821 のコピー",
        "Copy of IMG_4821",
        "IMG_4821 - Kopie (2)",
        "IMG_4821-edited",
        "IMG_4821-min",
        "2020-03-04 10.11.12",
        "FullSizeRender",
        "unnamed",
        "3fae9c0b-dead-4bee-a1ce-facade012345",
        "deadbeefcafe1234",
        "k3Jd9aQe2x",
    ],
)
def test_generated_name_has_no_descriptive_words(stem):
    assert file_names.extract_descriptive_words(f"/Lisbon trip/{stem}.jpg") == set()
    assert file_names.is_generated_name(f"/Lisbon trip/{stem}.jpg")


@pytest.mark.parametrize(
    "stem",
    [
        "Marta",
        "marta",
        "Max",
        "ROME2019",
        "IMG_4821 Marta",
        "IMG_4821_marta_wedding",
        "MartaInPorto",
        "Бабушка на даче",
        "祖母の誕生日",
        "京都",
        "할머니 생신",
        "दादी का जन्मदिन",
        "عيد ميلاد",
        "วันเกิดยาย",
    ],
)
def test_descriptive_name_would_be_lost_to_camera_name(stem):
    assert not file_names.is_generated_name(f"{stem}.jpg")
    assert file_names.would_lose_description(f"{stem}.jpg", "IMG_4821.jpg")
    assert not file_names.would_lose_description(f"{stem} - Copy (2).jpg", f"{stem}.jpg")


@pytest.mark.parametrize("keeper_stem", ["IMG_0001", "Porto", "a"])
@pytest.mark.parametrize(
    "suffix", ["_grandma", "-Grandma", " GRANDMA", ".grandma", "_grandma_1024"]
)
def test_word_added_to_keeper_name_is_a_description(keeper_stem, suffix):
    assert file_names.would_lose_description(f"{keeper_stem}{suffix}.jpg", f"{keeper_stem}.jpg")


@pytest.mark.parametrize("keeper_stem", ["IMG_0001", "Porto", "a"])
@pytest.mark.parametrize(
    "suffix",
    ["_small", "-copy", "_1024", " (1)", "_Resized", "-1024x768", "@2x", "-min", "-mogrify"],
)
def test_generated_suffix_is_not_a_description(keeper_stem, suffix):
    assert not file_names.would_lose_description(f"{keeper_stem}{suffix}.jpg", f"{keeper_stem}.jpg")


def test_different_phrase_is_a_description():
    assert file_names.would_lose_description("Marta in Porto.jpg", "Summer holiday.jpg")


@pytest.mark.parametrize("stem", ["a (1)", "a(12)", "Copy of a", "a - копия", "京都のコピー"])
def test_copy_marker_is_detected(stem):
    assert file_names.has_copy_marker(f"{stem}.jpg")


@pytest.mark.parametrize("stem", ["Porto (2019)", "copyright", "a 1"])
def test_other_suffix_is_not_a_copy_marker(stem):
    assert not file_names.has_copy_marker(f"{stem}.jpg")


def test_name_that_is_only_a_date_is_a_description():
    assert file_names.would_lose_description("1987-06-05.jpg", "scan0001.jpg")
    assert not file_names.would_lose_description("1987_06_05 (1).jpg", "1987-06-05.jpg")


def test_one_capitalized_word_is_a_description_beside_another_name():
    assert file_names.would_lose_description("Marta.jpg", "Porto.jpg")
    assert file_names.would_lose_description("Porto Marta.jpg", "Porto.jpg")
    assert not file_names.would_lose_description("Porto-mogrify.jpg", "Porto.jpg")
