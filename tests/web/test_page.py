"""End-to-end tests of the page in Chromium."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.images import save_image

HTML_FILE_NAME = "<img src=x onerror=alert(1)>"

DISPATCH_FILE_EVENT_SCRIPT = """([eventType, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], "example.jpg"));
    dispatchEvent(eventType === "drop"
        ? new DragEvent(eventType, { dataTransfer })
        : new ClipboardEvent(eventType, { clipboardData: dataTransfer }));
}"""


def get_tiles(page):
    """Return a locator of the grid's photo buttons, whose accessible names are the file names."""
    return page.locator(".tile > button")


def expect_leading_tiles(page, expected_hits):
    for index, hit in enumerate(expected_hits):
        expect(get_tiles(page).nth(index)).to_have_accessible_name(hit.path.name)


def dispatch_file_event(page, event_type, content):
    """Simulate a "drop" or "paste" of a file with the bytes `content`."""
    page.evaluate(DISPATCH_FILE_EVENT_SCRIPT, [event_type, list(content)])


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_typing_searches_and_url_stores_query(page, shared_client):
    server_url = shared_client.server_url
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(shared_client.login_url)
    expect(page.get_by_role("heading", name="April 2024")).to_be_visible()
    expect(page).to_have_url(server_url)

    page.keyboard.type("/a dog")  # The slash focuses the search field.
    expect(page).to_have_url(f"{server_url}?q=a+dog")
    expect_leading_tiles(page, shared_client.library.search("a dog", limit=3))
    expect(page.locator(".tile img").first).not_to_have_js_property("naturalWidth", 0)

    page.get_by_role("button", name="Filters").click()
    page.get_by_label("From").fill("2024-04-01")
    expect(get_tiles(page)).to_have_count(9)
    page.get_by_label("Order").select_option("Newest first")
    page.reload()
    expect(page.get_by_role("searchbox")).to_have_value("a dog")
    expect(page.get_by_label("Order")).to_have_value("date")
    expect(get_tiles(page)).to_have_count(9)
    page.go_back()
    page.go_back()
    expect(page.get_by_label("From")).to_have_value("")

    assert all(url.startswith((server_url, "data:")) for url in requested_urls)
    urls_with_token = [url for url in requested_urls if shared_client.token in url]
    assert urls_with_token == [shared_client.login_url]


def test_search_waits_for_end_of_ime_composition(page, shared_client):
    page.clock.install()
    page.goto(shared_client.login_url)
    expect(get_tiles(page).first).to_be_visible()
    page.get_by_role("searchbox").focus()
    devtools_session = page.context.new_cdp_session(page)
    composition = {"text": "いぬ", "selectionStart": 2, "selectionEnd": 2}
    devtools_session.send("Input.imeSetComposition", composition)
    page.clock.run_for(1000)
    assert page.evaluate("location.search") == ""
    devtools_session.send("Input.insertText", {"text": "犬"})
    expect(page).to_have_url(f"{shared_client.server_url}?q=%E7%8A%AC")


def test_grid_rows_are_justified_and_load_lazily(page, shared_client):
    page.set_viewport_size({"width": 390, "height": 600})
    page.goto(shared_client.login_url)
    loaded_images = page.locator(".tile img[src]")
    expect(loaded_images.first).to_be_visible()
    assert loaded_images.count() < get_tiles(page).count() == 80
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    boxes = [tile.bounding_box() for tile in get_tiles(page).all()[:6]]
    first_row = [box for box in boxes if box["y"] == boxes[0]["y"]]
    heights = [box["height"] for box in first_row]
    assert heights == pytest.approx([heights[0]] * len(heights), abs=0.1)
    right_edge = first_row[-1]["x"] + first_row[-1]["width"]
    assert right_edge == pytest.approx(page.evaluate("document.body.clientWidth"), abs=1)

    get_tiles(page).last.scroll_into_view_if_needed()
    expect(get_tiles(page)).to_have_count(100)


def test_search_by_chosen_dropped_or_pasted_file(page, shared_client, album_directory):
    photo_directory = album_directory / "home"
    first_tile = get_tiles(page).first
    page.goto(shared_client.login_url)
    expect(first_tile).to_be_visible()
    with page.expect_file_chooser() as file_chooser:
        page.get_by_role("button", name="Search by a photo").click()
    file_chooser.value.set_files(photo_directory / "12.jpg")
    expect(first_tile).to_have_accessible_name("12.jpg")

    for event_type, file_name in [("drop", "13.jpg"), ("paste", "14.jpg")]:
        dispatch_file_event(page, event_type, (photo_directory / file_name).read_bytes())
        expect(first_tile).to_have_accessible_name(file_name)

    dispatch_file_event(page, "drop", b"plain text")
    expect(page.get_by_role("alert")).to_contain_text("Cannot read")
    page.get_by_role("button", name="Remove the example photo").click()
    expect(first_tile).to_have_accessible_name("99.jpg")


def test_viewer_keyboard_shortcuts(page, shared_client, album_directory):
    page.goto(shared_client.login_url)
    get_tiles(page).first.press("Enter")
    viewer = page.get_by_role("dialog")
    expect(viewer).to_contain_text(str(album_directory / "trip" / "99.jpg"))
    page.keyboard.press("ArrowRight")
    expect(viewer).to_contain_text("8 Apr 2024, 12:00")
    expect(viewer).to_contain_text("96 × 64 · JPEG")
    page.keyboard.press("Escape")
    expect(get_tiles(page).nth(1)).to_be_focused()

    page.keyboard.press("m")  # More like this.
    query_path = album_directory / "trip" / "98.jpg"
    expect_leading_tiles(page, shared_client.library.search(like=[query_path], limit=3))


def test_marks_are_stored_and_reorder_results(page, start_server, album_library):
    first_hit, _, third_hit = album_library.search("a dog", limit=3)
    page.goto(f"{start_server(album_library).login_url}&q=a+dog")
    page.locator(".tile").first.hover()
    wrong_button = page.get_by_role("button", name="Wrong").first
    wrong_button.click()
    expect(wrong_button).to_have_attribute("aria-pressed", "true")

    right_buttons = page.get_by_role("button", name="Right", include_hidden=True)
    for index, expected_state in [(1, "true"), (1, "false"), (2, "true")]:
        get_tiles(page).nth(index).press("y")
        expect(right_buttons.nth(index)).to_have_attribute("aria-pressed", expected_state)
    stored_marks = {mark.id: mark.right for mark in album_library.marks("a dog")}
    assert stored_marks == {first_hit.id: False, third_hit.id: True}

    page.get_by_role("button", name="Update results").click()
    expect_leading_tiles(page, [third_hit])
    expect(page.get_by_role("button", name=first_hit.path.name)).to_have_count(0)


def test_train_and_roll_back(page, start_server, album_library):
    def get_text_model_name():
        return album_library.registry.get_text_model().name

    for photo_id, text in [(1, "a dog"), (2, "a cat")]:
        ranked_ids = [hit.id for hit in album_library.search(like=[photo_id], limit=100)]
        album_library.mark(text, right=ranked_ids[:15], wrong=ranked_ids[-15:])
    base_model_name = get_text_model_name()
    client = start_server(album_library)
    page.goto(client.login_url)
    page.get_by_role("link", name="Training").click()
    page.get_by_role("button", name="Train").click()
    expect(page.get_by_role("progressbar")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("button", name="Full report").click(timeout=120_000)
    result = client.get_json("training")
    assert download.value.path().read_bytes() == Path(result["report"]).read_bytes()
    for metrics in (result["before"], result["after"]):
        expect(page.get_by_role("table")).to_contain_text(f"{metrics['text_to_image']['map']:.3f}")

    use_button = page.get_by_role("button", name=f"Use {result['model']}")
    if not result["promoted"]:  # A tiny random model may not improve significantly.
        use_button.click()
    # 2 queries, each with a row before and a row after training, of 8 thumbnails.
    expect(page.locator(".thumbnail-row img")).to_have_count(2 * 2 * 8)
    assert get_text_model_name() == result["model"]
    page.get_by_role("button", name="Roll back").click()
    expect(use_button).to_be_enabled()
    assert get_text_model_name() == base_model_name


def test_duplicate_review_keyboard_shortcuts(page, start_server, library, tmp_path):
    directory = tmp_path / "photos"
    shutil.copy(save_image(directory / "a.jpg", 1, size=(600, 400)), directory / "a copy.jpg")
    marked_pair = [save_image(directory / f"b{seed}.jpg", seed) for seed in (2, 3)]
    library.index(directory)
    library.mark_pair(*marked_pair, same=True)
    page.goto(f"{start_server(library).login_url}&view=duplicates")
    expect(page.get_by_role("heading", name="Group 1 of 2")).to_be_visible()
    expect(page.locator(".file-card").first).to_contain_text("Keeper")
    expect(page.get_by_label("Trash a copy.jpg")).to_be_checked()
    page.keyboard.press("z")
    expect(page.locator(".zoom-pane img")).to_have_count(2)
    for image in page.locator(".zoom-pane img").all():
        expect(image).to_have_css("scale", "4")
    page.keyboard.press("z")

    page.keyboard.press("ArrowRight")
    expect(page.locator(".file-card").last).to_contain_text("Edit")
    expect(page.locator(".file-card :checked")).to_have_count(0)
    page.keyboard.press("n")  # Not a duplicate.
    expect(page.get_by_role("heading", name="Group 1 of 1")).to_be_visible()
    assert [mark.same for mark in library.pair_marks()] == [False]

    page.keyboard.press("t")  # Trash the selection.
    expect(page.get_by_role("dialog")).to_contain_text("Move 1 file")
    page.keyboard.press("Enter")  # Cancel has the focus.
    expect(page.locator("dialog")).to_have_count(0)
    assert len(list_file_names(directory)) == 4

    page.keyboard.press("t")
    expect(page.get_by_role("button", name="Cancel")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Every group is reviewed")).to_be_visible()
    assert list_file_names(directory) == ["a.jpg", "b2.jpg", "b3.jpg"]
    assert list_file_names(tmp_path / "data" / "Trash" / "files") == ["a copy.jpg"]


def test_trash_all_excludes_unchecked_file(page, start_server, library, tmp_path):
    directory = tmp_path / "photos"
    original_path = save_image(directory / "a.jpg", 1)
    for copy_name in ["a copy.jpg", "a copy 2.jpg"]:
        shutil.copy(original_path, directory / copy_name)
    os.utime(original_path, (1e9, 1e9))  # An older modification time makes it the keeper.
    library.index(directory)
    page.goto(f"{start_server(library).login_url}&view=duplicates")
    page.get_by_label("Trash a copy.jpg").uncheck()
    page.get_by_role("button", name="Trash all").click()
    expect(page.get_by_role("dialog")).to_contain_text("Move 1 file")


def test_empty_library_suggests_directory_and_renders_html_names_as_text(
    page, start_server, library, tmp_path
):
    directory = tmp_path / HTML_FILE_NAME
    save_image(directory / f"{HTML_FILE_NAME}.jpg", 1)
    (directory / "empty.jpg").touch()
    page.goto(start_server(library, suggested_directory=directory).login_url)
    page.get_by_role("button", name=f"Index {directory}").click()
    expect(page.get_by_text("Refreshed: 1 added.")).to_be_visible()
    expect(page.get_by_text(str(directory / "empty.jpg"))).to_be_visible()
    page.get_by_role("link", name="Photos", exact=True).click()
    get_tiles(page).click()
    expect(page.get_by_role("heading", name=f"{HTML_FILE_NAME}.jpg")).to_be_visible()
    expect(page.locator("img[src=x]")).to_have_count(0)


def test_read_only_page_hides_write_controls(page, start_server, album_library):
    page.goto(f"{start_server(album_library, read_only=True).login_url}&q=a+dog")
    expect(get_tiles(page).first).to_be_visible()
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(["Photos", "Library"])
    expect(page.get_by_role("button", name="Wrong", include_hidden=True)).to_have_count(0)
