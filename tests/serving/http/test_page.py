"""Tests of the upload page in Chromium."""

import io
import re
from itertools import combinations
from pathlib import Path

import pillow_heif
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from tests.support.color_model import encode_solid_image, write_color_model
from tests.support.people import compose_image, encode_jpeg, write_image
from tests.support.server import start_server
from tests.support.waiting import wait_until

MARKUP = "<img src=x onerror=alert(1)>"
PREDICT_URL = "**/predict?*"
BOX_SIDES = [("left", "x"), ("top", "y"), ("right", "x"), ("bottom", "y")]


def create_upload(name, content):
    return {"name": name, "mimeType": "image/jpeg", "buffer": content}


def get_rectangles(page, selector):
    script = "elements => elements.map(element => element.getBoundingClientRect().toJSON())"
    return page.locator(selector).evaluate_all(script)


def check_tags_are_readable(page, container):
    """Assert that visible tags are inside the image and disjoint, and return their rectangles."""
    (figure,) = get_rectangles(page, f"{container} .figure")
    tags = get_rectangles(page, f"{container} .tag:visible")
    for tag in tags:
        assert tag["height"] >= 14
        assert figure["left"] - 0.1 <= tag["left"] < tag["right"] <= figure["right"] + 0.1
        assert figure["top"] - 0.1 <= tag["top"] < tag["bottom"] <= figure["bottom"] + 0.1
    for a, b in combinations(tags, 2):
        overlap_width = min(a["right"], b["right"]) - max(a["left"], b["left"])
        overlap_height = min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])
        assert min(overlap_width, overlap_height) < 0.1
    return tags


def test_images_are_selected_and_cleared_by_keyboard(page, server):
    page.goto(server.url)
    expect(page.locator("#model")).to_contain_text("3 labels")
    # Chromium starts to intercept a moment after it is asked to, and a key can overtake that.
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Tab")
        page.keyboard.press("Tab")
        expect(page.locator("#choose")).to_be_focused()
        page.keyboard.press("Enter")
    files = [
        encode_solid_image("green", (1600, 400)),
        encode_solid_image((0, 0, 9)),
        encode_solid_image("red", format="TIFF"),
        b"?",
    ]
    chooser.value.set_files([create_upload("long" * 40, content) for content in files])

    expect(page.get_by_role("status")).to_have_text("3 of 4 done, 1 failed")
    expect(page.locator("h3")).to_have_text(["green", "Unknown", "red"])
    expect(page.locator(".unknown meter:visible")).to_have_count(0)
    expect(page.locator(".error")).to_contain_text("not an image")
    confidence = server.predict(files[0]).json()["predictions"][0]["confidence"]
    assert page.locator("meter").first.evaluate("meter => meter.value") == confidence
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".card")).to_have_count(0)


@pytest.mark.parametrize(
    "event",
    [
        "new DragEvent('drop', {dataTransfer: data, bubbles: true})",
        "new ClipboardEvent('paste', {clipboardData: data, bubbles: true})",
    ],
    ids=["drop", "paste"],
)
def test_dropped_or_pasted_image_is_classified(page, server, event):
    page.goto(server.url)

    page.evaluate(
        f"""bytes => {{
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], "a.jpg"));
            document.body.dispatchEvent({event});
        }}""",
        list(encode_solid_image("blue")),
    )

    expect(page.locator("h3")).to_have_text("blue")


def test_labels_and_file_names_are_not_parsed_as_html(page, tmp_path):
    model = write_color_model(tmp_path / "model.onnx", (MARKUP, "b", "c"), candidate=MARKUP)
    with start_server(tmp_path, "--model", model) as server:
        page.goto(server.url)
        page.set_input_files("#files", create_upload(MARKUP, encode_solid_image("red")))

        expect(page.locator("h3")).to_have_text(MARKUP)
        expect(page.locator("h2")).to_have_text(MARKUP)
        expect(page.locator("img")).to_have_count(1)


@pytest.mark.parametrize("image_format", ["JPEG", "WEBP", "PNG", "TIFF", "HEIF", "PPM"])
def test_preview_is_upright_and_aligned_with_box(page, server, image_format):
    pillow_heif.register_heif_opener()
    image, buffer, exif = Image.new("L", (1500, 3000)), io.BytesIO(), Image.Exif()
    box = [750, 150, 1200, 1500]
    image.paste(255, box)
    if image_format != "PPM":  # PGM has no orientation tag.
        exif[ExifTags.Base.Orientation] = 6
        image = image.transpose(Image.Transpose.ROTATE_90)
    image.save(buffer, image_format, exif=exif.tobytes())
    content = server.predict(buffer.getvalue(), params={"preview": "true"}).json()
    content["predictions"][0]["box"] = box
    page.route(PREDICT_URL, lambda route: route.fulfill(json=content))
    page.goto(server.url)
    expect(page.locator("#model")).to_contain_text("3 labels")  # This line shifts the layout.

    page.set_input_files("#files", create_upload("a", b"replaced by the route"))

    page.locator("img").evaluate("image => image.decode()")
    (figure,), (drawn_box,) = get_rectangles(page, ".figure"), get_rectangles(page, ".box")
    scale = figure["width"] / 1500
    expected_box = pytest.approx([value * scale for value in box], abs=2)
    assert figure["height"] == pytest.approx(3000 * scale, abs=1)
    assert [drawn_box[side] - figure[origin] for side, origin in BOX_SIDES] == expected_box
    page.locator(".box, .tag").evaluate_all("overlays => overlays.forEach(item => item.remove())")
    screenshot = page.locator("img").screenshot()
    pixels = Image.open(io.BytesIO(screenshot)).convert("L")
    interior = pixels.crop((2, 2, pixels.width - 2, pixels.height - 2))
    white_region = interior.point(lambda value: value > 128).getbbox()
    assert [value + 2 for value in white_region] == expected_box


def test_tags_of_43_faces_are_readable(page, tmp_path, face_model, people):
    placements = [
        ((110 * (index % 11), 130 * (index // 11) - 14), people.crop_portrait(index, 0, height=120))
        for index in range(43)
    ]
    crowd = encode_jpeg(compose_image((1210, 500), placements))
    with start_server(tmp_path, "--model", face_model) as server:
        face_count = len(server.predict(crowd).json()["predictions"])
        assert face_count >= 43
        page.goto(server.url)
        page.set_input_files("#files", create_upload("crowd.jpg", crowd))
        expect(page.locator(".card .box")).to_have_count(face_count)

    # Tags that do not fit the thumbnail are counted, and shown in the viewer.
    expect(page.locator(".hidden-tags")).to_be_visible()
    hidden_count = face_count - len(check_tags_are_readable(page, ".card"))
    expect(page.locator(".hidden-tags")).to_contain_text(f" {hidden_count} more ")
    page.locator(".prediction").nth(4).hover()
    expect(page.locator(".card .box").nth(4)).to_contain_class("highlighted")

    page.get_by_role("button", name="Enlarge").click()
    assert len(check_tags_are_readable(page, "#viewer")) == face_count
    expect(page.locator("#viewer .tag.ok").first).to_contain_text(re.compile("ada|bo|cy"))
    (initial_figure,) = get_rectangles(page, "#viewer .figure")
    page.get_by_role("button", name="Zoom in").click()
    assert get_rectangles(page, "#viewer .figure")[0]["width"] > initial_figure["width"]
    page.keyboard.press("Escape")
    expect(page.locator("#viewer")).to_be_hidden()


@pytest.mark.parametrize(
    ("handle_route", "message"),
    [
        (lambda route: route.abort(), "network or file read error"),
        (lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), "HTTP 502"),
        (
            lambda route: route.fulfill(status=503, json={"error": "queue is full"}),
            "queue is full",
        ),
    ],
    ids=["network", "proxy", "overload"],
)
def test_failed_upload_is_counted_and_can_be_retried(page, server, handle_route, message):
    page.route(PREDICT_URL, handle_route)
    page.goto(server.url)

    page.set_input_files("#files", create_upload("a.jpg", encode_solid_image("red")))

    expect(page.get_by_role("status")).to_have_text("0 of 1 done, 1 failed")
    expect(page.locator(".error")).to_contain_text(message)
    page.unroute(PREDICT_URL)
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_role("status")).to_have_text("1 of 1 done")


@pytest.fixture
def stalled_routes(page, server):
    """Occupy all four upload slots with requests that get no response, and queue a fifth image."""
    routes = []
    page.clock.install()
    page.route(PREDICT_URL, lambda route: routes.append(route), times=4)
    page.goto(server.url)
    page.set_input_files("#files", [create_upload("a.jpg", encode_solid_image("red"))] * 5)
    wait_until(lambda: page.title() and len(routes) == 4)  # A page call dispatches route events.
    expect(page.get_by_role("status")).to_have_text("0 of 5 done")
    return routes


def test_stalled_uploads_time_out_and_release_their_slots(page, stalled_routes):
    page.clock.fast_forward(61_000)

    expect(page.get_by_role("status")).to_have_text("1 of 5 done, 4 failed")
    expect(page.locator(".error").first).to_contain_text("timed out after 60 s")


def test_cancel_releases_upload_slot(page, stalled_routes):
    page.get_by_role("button", name="Cancel").first.click()

    expect(page.get_by_role("status")).to_have_text("1 of 5 done, 1 cancelled")


def test_clear_aborts_active_uploads(page, stalled_routes):
    page.get_by_role("button", name="Clear").click()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 5)  # Timeouts must not free the slots.
    page.set_input_files("#files", create_upload("b.jpg", encode_solid_image("blue")))

    expect(page.get_by_role("status")).to_have_text("1 of 1 done")
    expect(page.locator("h3")).to_have_text("blue")
    wait_until(lambda: page.title() and all(route.request.failure for route in stalled_routes))


def test_dropped_directory_uploads_its_images_recursively(page, server):
    for index in range(101):  # Chromium lists 100 entries per call.
        write_image(Path(f"album/{index:03}.txt"), b"text")
    for name in ("a.jpg", "z.JPG", "nested/b.jpg", ".hidden.jpg", "@eaDir/thumbnail.jpg"):
        write_image(Path("album", name), encode_solid_image("red"))
    Path("empty").mkdir()
    page.goto(server.url)
    expect(page.locator("#model")).to_contain_text("3 labels")
    session = page.context.new_cdp_session(page)
    paths = [str(Path(name).resolve()) for name in ("album", "empty")]
    data = {"items": [], "files": paths, "dragOperationsMask": 1}

    for event in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": event, "x": 180, "y": 150, "data": data})

    expect(page.get_by_role("status")).to_have_text("3 of 4 done, 1 failed")
    expected_names = ["album/a.jpg", "album/nested/b.jpg", "album/z.JPG", "empty"]
    expect(page.locator("h2")).to_have_text(expected_names)
    expect(page.locator(".error")).to_contain_text("contains no images")


def test_page_prompts_for_api_key_and_keeps_queued_images(page, authenticated_server):
    page.goto(authenticated_server.url)
    expect(page.locator("#key")).to_be_focused()
    page.set_input_files("#files", create_upload("a.jpg", encode_solid_image("red")))

    page.locator("#key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("Invalid API key.")
    page.keyboard.type("open-sesame\n")

    expect(page.locator("h3")).to_have_text("red")


def test_api_docs_load_offline(page, authenticated_server):
    page.goto(f"{authenticated_server.url}/docs")

    expect(page.locator("[data-path='/predict']")).to_be_visible()
