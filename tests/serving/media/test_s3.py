"""boto3 against a minimal S3 server on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from serving.errors import ImageError, UserError
from serving.media import s3
from serving.media.discovery import ImageScanner

KEYS = ["a//b.jpg", "a/./c.jpg", "a/d e.png", "a/notes.txt", "a/@eaDir/f.jpg", "/g.jpg", "a/h/"]


class S3Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle_request(self):
        url, objects = urlsplit(self.path), self.server.objects
        bucket, _, key = unquote(url.path)[1:].partition("/")
        status, body = 200, b""
        if bucket != "bucket":
            status, body = 404, b"<Error><Code>NoSuchBucket</Code></Error>"
        elif self.command == "PUT":
            objects[key] = self.rfile.read(int(self.headers["Content-Length"]))
        elif not key:
            prefix = parse_qs(url.query).get("prefix", [""])[0]
            keys = (key for key in sorted(objects) if key.startswith(prefix))
            entries = "".join(f"<Contents><Key>{key}</Key></Contents>" for key in keys)
            body = f"<ListBucketResult>{entries}</ListBucketResult>".encode()
        elif key in objects:
            body = objects[key]
        else:
            status, body = 404, b"<Error><Code>NoSuchKey</Code></Error>"
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = handle_request  # noqa: N815 (http.server's names)


@pytest.fixture(scope="module")
def objects():
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), S3Handler) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        server.objects = {key: key.encode() for key in KEYS}
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_REGION", "us-east-1")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        patch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.objects
        server.shutdown()


def list_uris(uri):
    return [s3.format_path(f.path) for f in s3.list_images(s3.parse_path(uri), ImageScanner())]


@pytest.mark.parametrize("text", ["s3://b/a//c.jpg", "s3://b//a/./../c.jpg", "s3://b", "a.jpg"])
def test_format_path_inverts_parse_path(text):
    assert s3.format_path(s3.parse_path(text)) == text


def test_listed_keys_are_preserved_and_readable(objects):
    uris = list_uris("s3://bucket")

    assert uris == [f"s3://bucket/{key}" for key in ("/g.jpg", *KEYS[:3])]
    assert list_uris("s3://bucket/a/") == uris[1:]
    assert list_uris("s3://bucket/a//") == ["s3://bucket/a//b.jpg"]
    assert list_uris("s3://bucket/a/notes.txt") == ["s3://bucket/a/notes.txt"]
    for uri in uris:
        assert s3.read_object(s3.parse_path(uri)) == objects[uri.removeprefix("s3://bucket/")]


def test_upload_preserves_key(objects):
    Path("predictions.csv").write_text("path")
    output = s3.parse_path("s3://bucket/output//predictions.csv")

    s3.check_bucket(output)
    s3.upload_file(Path("predictions.csv"), output)

    assert objects["output//predictions.csv"] == b"path"


@pytest.mark.usefixtures("objects")
def test_only_missing_object_raises_image_error():
    with pytest.raises(ImageError, match="no such object"):
        s3.read_object(s3.parse_path("s3://bucket/missing.jpg"))
    with pytest.raises(UserError, match="no such object or prefix"):
        list_uris("s3://bucket/missing")
    for function in (s3.read_object, s3.check_bucket):
        with pytest.raises(UserError, match=r"^s3://other/a\.jpg: no such bucket") as raised:
            function(s3.parse_path("s3://other/a.jpg"))
        assert not isinstance(raised.value, ImageError)
