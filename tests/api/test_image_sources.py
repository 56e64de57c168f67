import asyncio
import base64
import copy
import io
import os
import random
import struct
import subprocess
import sys
import threading
import time
import zlib
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image
from transformers.image_utils import load_image

from rollout.text.chat.messages import read_chat
from rollout.text.media import fetch
from rollout.text.media.images import ImageReader, to_data_url

pytestmark = [pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning"), pytest.mark.timeout(30)]

READER = ImageReader(max_bytes=100_000, max_pixels=10_000, folder=None, domains=())


def noise(mode="RGB", seed=0):
    return Image.frombytes("RGBA", (12, 8), random.Random(seed).randbytes(384)).convert(mode)


def encode(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def frames(kind, **options):
    return encode(noise(), kind, save_all=True, append_images=[noise(seed=1)], **options)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def pixels(image):
    return image.mode, image.size, image.tobytes()


def claiming(width, height, png):
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def refusal(reader, source):
    with pytest.raises(ValueError, match="image") as caught:
        reader.read(source)
    assert len(str(caught.value)) < 400
    return str(caught.value)


PNG = encode(noise())
FILES = {
    **{kind: encode(noise(), kind) for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP")},
    **{mode: encode(noise(mode)) for mode in ("RGBA", "LA", "L", "1")},
    **{f"turned {kind}": encode(noise(), kind, exif=turned(6)) for kind in ("PNG", "JPEG", "WEBP")},
    "mirrored": encode(noise(), "JPEG", exif=turned(2)),
    "CMYK": encode(noise("CMYK"), "JPEG"),
    "palette with alpha": encode(noise().convert("P"), transparency=bytes(range(256))),
    "camera": frames("MPO"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_source_gives_the_pixels_of_transformers(name, tmp_path, recwarn):
    data, path = FILES[name], tmp_path / "a picture é"
    path.write_bytes(data)
    expected = pixels(load_image(str(path)))
    recwarn.clear()
    text = base64.b64encode(data).decode()
    sources = [data, path, str(path), path.as_uri(), text, text.rstrip("="), base64.encodebytes(data).decode()]
    sources += [f"data:image/png;base64,{text}", {"url": text, "detail": "auto"}, Image.open(io.BytesIO(data))]
    sources += [to_data_url(source) for source in (data, path, Image.open(io.BytesIO(data)))]
    for source in sources:
        assert pixels(replace(READER, folder=str(tmp_path)).read(source)) == expected
    assert not recwarn.list


def test_the_callers_image_is_neither_changed_nor_shared():
    image = Image.open(io.BytesIO(FILES["turned JPEG"]))
    assert READER.read(READER.read(image)).size == (8, 12)
    assert (image.size, image.getexif()[0x0112]) == ((12, 8), 6)
    image = noise()
    READER.read(image).paste(0, (0, 0, 12, 8))
    assert pixels(image) == pixels(noise())


def test_limits_are_exact(tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    reader = ImageReader(len(PNG), 96, str(tmp_path), ())
    for source in (PNG, path, to_data_url(PNG), base64.encodebytes(PNG).decode()):
        assert reader.read(source).size == (12, 8)
        assert "max_image_bytes" in refusal(replace(reader, max_bytes=len(PNG) - 1), source)
    for source in (PNG, noise()):
        assert "max_image_pixels" in refusal(replace(reader, max_pixels=95), source)


def test_pixels_are_counted_before_decoding(monkeypatch):
    bitmap = FILES["BMP"]
    assert "5000x5000 pixels" in refusal(READER, bitmap[:18] + struct.pack("<II", 5000, 5000) + bitmap[26:])
    monkeypatch.delitem(Image.OPEN, "PNG")  # its parser may already allocate
    huge = claiming(50_000, 50_000, PNG)
    for data in (huge, PNG[:33] + huge[8:]):
        assert "50000x50000 pixels" in refusal(READER, data)


def test_the_limit_of_pil_does_not_apply(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 60)
    for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP"):
        assert READER.read(FILES[kind]).size == (12, 8)
    assert Image.MAX_IMAGE_PIXELS == 60


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        *[(frames(kind), "video") for kind in ("GIF", "PNG", "WEBP")],
        (Image.open(io.BytesIO(frames("GIF"))), "video"),
        (encode(noise(), "EPS"), "not a PNG"),
        (b"", "not a PNG"),
        (PNG[:20], "cannot be decoded"),
        (PNG[:200], "cannot be decoded"),
        (FILES["JPEG"][:-40], "cannot be decoded"),
        (Image.new("RGB", (0, 3)), "no pixels"),
        ("data:image/png," + "a" * 10**6, "must begin like"),
        ("data:image/png;base64,iVBO!!!!Rw0K", "not valid base64"),
        ("é" * 5000, "not valid base64"),
        ("A" * 10**6, "max_image_bytes"),
        ("/9j/photo.jpg", "allowed_local_media_path"),
        ("s3://bucket/a.png", "must begin with"),
        ("file://elsewhere/a.png", "must begin with"),
        ("http://127.0.0.1:port/a.png", "not valid"),
        ({"path": "a.png"}, "needs a 'url'"),
        ({"url": PNG, "detail": "low"}, "detail"),
        *[(value, "must be a PIL image") for value in ("", None, 3, [PNG] * 100)],
    ],
    ids=lambda value: ascii(value)[:24] if isinstance(value, str) else type(value).__name__,
)
def test_bad_sources_are_refused_with_the_cause(source, cause):
    assert cause in refusal(READER, source)


def test_files_are_read_only_beneath_the_folder(tmp_path):
    inside, outside = tmp_path / "media", tmp_path / "media2"
    for folder in (inside, outside):
        folder.mkdir()
        (folder / "a.png").write_bytes(PNG)
    (inside / "out").symlink_to(outside)
    (inside / "loop").symlink_to("loop")
    (tmp_path / "alias").symlink_to(inside)
    reader = replace(READER, folder=str(tmp_path / "alias"))
    assert reader.read(inside / "a.png").size == (12, 8)
    assert "No such file" in refusal(reader, inside / "b.png")
    assert "allowed_local_media_path" in refusal(READER, inside / "a.png")
    for folder in (outside, inside / "out", inside / "../media2", inside / "loop/../out", outside.as_uri()):
        present, absent = (refusal(reader, f"{folder}/{name}") for name in ("a.png", "b.png"))
        assert "allowed_local_media_path" in present
        assert present == absent.replace("b.png", "a.png")


def test_special_files_are_not_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", tmp_path):
        assert "not a regular file" in refusal(replace(READER, folder=str(tmp_path)), path)
        with pytest.raises(ValueError, match="not a regular file"):
            to_data_url(path)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        route, _, query = self.path.partition("?")
        self.send_response({"/to": 302, "/loop": 307, "/missing": 404}.get(route, 200))
        self.send_header("Location", query or "/loop")
        if route == "/short":
            self.send_header("Content-Length", len(PNG) + 1)
        try:
            if route == "/slow":
                for _ in range(200):
                    self.send_header("Wait", "more")
                    self.flush_headers()
                    time.sleep(0.02)
            self.end_headers()
            self.wfile.write(PNG)
            while route == "/endless":
                self.wfile.write(bytes(10_000))
        except ConnectionError:
            pass

    def log_message(self, *args):
        pass


@pytest.fixture
def hosts():
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    for server in servers:
        server.seen, server.name = [], f"127.0.0.1:{server.server_port}"
        server.url, server.reader = f"http://{server.name}", replace(READER, domains=(server.name,))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


def test_urls_are_fetched_from_allowed_hosts(hosts):
    first, second = hosts
    for path in ("/a.png?signature=a%2Fb%7E", "/to?/b.png", "/é 1.png"):
        assert pixels(first.reader.read(first.url + path)) == pixels(noise())
    assert first.seen == ["/a.png?signature=a%2Fb%7E", "/to?/b.png", "/b.png", "/%C3%A9%201.png"]

    async def in_a_running_loop():
        return replace(READER, domains=("127.0.0.1",)).read(f"{first.url}/to?{second.url}/c.png")

    assert pixels(asyncio.run(in_a_running_loop())) == pixels(noise())
    assert second.seen == ["/c.png"]


def test_other_hosts_get_no_request(hosts, tmp_path):
    first, second = hosts
    (tmp_path / "a.png").write_bytes(PNG)
    redirects = [f"{first.url}/to?{to}" for to in (second.url, f"//{second.name}/", (tmp_path / "a.png").as_uri())]
    for url in (second.url, f"http://{first.name}@{second.name}/", *redirects):
        assert "allowed_media_domains" in refusal(replace(first.reader, folder=str(tmp_path)), url)
    for domains in ((), ("127.0.0",), ("27.0.0.1",)):
        assert "allowed_media_domains" in refusal(replace(READER, domains=domains), second.url)
    assert second.seen == []


@pytest.mark.parametrize(
    ("route", "cause"),
    [("missing", "404"), ("loop", "redirected more"), ("endless", "max_image_bytes"), ("short", "cannot be fetched")],
)
def test_failed_downloads_name_the_cause(hosts, route, cause):
    assert cause in refusal(hosts[0].reader, f"{hosts[0].url}/{route}")


def test_the_deadline_holds_while_bytes_keep_coming(hosts, monkeypatch):
    monkeypatch.setattr(fetch, "DEADLINE", 0.2)
    assert "within 0.2 seconds" in refusal(hosts[0].reader, f"{hosts[0].url}/slow")


def test_the_module_needs_neither_pillow_nor_torch():
    code = """
import sys
sys.modules.update(PIL=None, torch=None, transformers=None)
from rollout.text.chat.messages import read_chat
from rollout.text.media.images import ImageReader, to_data_url
assert read_chat([{"role": "user", "content": [{"type": "image", "url": "a"}]}])[1] == {"image": ["a"]}
assert to_data_url(b"GIF89a") == "data:image/gif;base64,R0lGODlh"
ImageReader(9, 9, None, ()).read(b"GIF89a")
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment, check=False)
    assert result.stderr.endswith("ValueError: images need pillow: pip install pillow\n")


def test_images_are_taken_out_of_messages_in_order():
    parts = [
        {"type": "image_url", "image_url": {"url": "a", "detail": "high", "min_pixels": None}},
        {"type": "image_url", "image_url": "b"},
        {"type": "image", "text": None, "image": None},
        *[{"type": "image", "url": None, key: key} for key in ("image", "url", "path", "base64")],
    ]
    messages = [
        {"role": "user", "name": "n", "content": [*parts, {"type": "text", "text": "t", "image": None}]},
        {"role": "assistant", "content": "text"},
        {"role": "tool", "content": [{"type": "image", "image": PNG}]},
    ]
    before = copy.deepcopy(messages)
    split, sources = read_chat(messages)
    assert sources == {"image": ["a", "b", None, "image", "url", "path", "base64", PNG]}
    assert split == [
        {"role": "user", "name": "n", "content": [*[{"type": "image"}] * 7, {"type": "text", "text": "t"}]},
        messages[1],
        {"role": "tool", "content": [{"type": "image"}]},
    ]
    assert messages == before


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        *[({"type": kind}, "has none") for kind in ("video_url", "audio_url", "input_audio")],
        ({"video": "a"}, "needs the type 'video'"),
        ({"type": "file"}, "type 'file'"),
        ({"type": ["image"]}, "the types are"),
        ({"image": "a"}, "needs the type 'image'"),
        ({"type": "image_url"}, "has none"),
        ({"type": "image_url", "image_url": {"url": None}}, "needs a 'url'"),
        ({"type": "image_url", "image_url": {"url": "a", "detail": "low"}}, "detail='low'"),
        ({"type": "image", "image": "a", "min_pixels": 4}, "min_pixels"),
        ({"type": "image", "resized_height": 28}, "resized_height"),
        ({"type": "image", "url": "a", "path": "b"}, "url and path"),
    ],
)
def test_parts_that_would_be_misread_are_refused(part, cause):
    with pytest.raises(ValueError, match=cause):
        read_chat([{"role": "user", "content": [part]}])
