"""A store on loopback that speaks enough of S3 and of GCS's JSON API, and can be slow or down."""

import base64
import contextlib
import hashlib
import itertools
import json
import os
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

BUCKET = "bucket"
KEY_ID, SECRET = "AKIDOFTHETESTS", "secret-of-the-tests"


def environment(address):
    """Every client goes to `address`, and none asks a cloud's metadata service."""
    return {
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": address,
        "AWS_ENDPOINT_URL_S3": address,
        "CLOUDSDK_CONFIG": os.devnull,
        "FSSPEC_GS_TOKEN": "anon",
        "GOOGLE_APPLICATION_CREDENTIALS": "",
        "NO_GCE_CHECK": "true",
        "STORAGE_EMULATOR_HOST": address,
    }


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.parts, self.ids = {}, {}, itertools.count()
        self.history, self.downloads = [], []
        """Each key that was written, with its content or with None; and each that was read."""
        self.latency, self.failure = 0.0, None
        """`failure` is the status of every answer."""
        self.times, self.types = {}, {}
        """Each key's time of writing, and the Content-Type of a small one."""
        self.before_answer = lambda method, path: None
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients are killed in the middle of a request."""

    def put(self, key, content):
        self.history.append((key, content))
        if content is None:
            self.objects.pop(key, None)
        else:
            self.objects[key], self.times[key] = content, time.time()

    def date(self, key):
        return time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(self.times.get(key)))

    def below(self, prefix, delimiter=""):
        """The keys, and the folders that hide others."""
        keys = sorted(key for key in self.objects if key.startswith(prefix))
        deep = {key for key in keys if delimiter and delimiter in key[len(prefix) :]}
        folders = {key[: key.index(delimiter, len(prefix)) + 1] for key in deep}
        return [key for key in keys if key not in deep], sorted(folders)

    def save(self, prefix, folder):
        """As a tool that copies a bucket would."""
        for key, content in list(self.objects.items()):
            if key.startswith(f"{prefix}/"):
                (file := folder / key.removeprefix(f"{prefix}/")).parent.mkdir(0o777, True, True)
                file.write_bytes(content)
        return folder


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def answer(self):
        url, size = urlsplit(self.path), int(self.headers.get("Content-Length", 0))
        query, body = dict(parse_qsl(url.query, keep_blank_values=True)), self.rfile.read(size)
        if len(body) < size:
            return
        time.sleep(self.server.latency)
        self.server.before_answer(self.command, unquote(self.path))
        gcs = re.fullmatch(r"(/\w+)?/storage/v1/b/([^/]+)(/o/?(.*))?", url.path)
        with self.server.lock:
            if gcs:
                reply = self.as_gcs(gcs[2], gcs[3] and unquote(gcs[4]), query, body)
            else:
                bucket, _, key = unquote(url.path[1:]).partition("/")
                reply = self.as_s3(bucket, key, query, body)
        status, content, headers = (*reply, {})[:3]
        content = json.dumps(content) if isinstance(content, dict) else content
        content = content.encode() if isinstance(content, str) else content
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def log_message(self, *arguments):
        pass

    def content_of(self, key):
        content = self.server.objects[key]
        headers = {"ETag": f'"{hashlib.md5(content).hexdigest()}"'}
        headers["Last-Modified"] = self.date_time_string(self.server.times.get(key))
        self.server.downloads += [key] * (self.command == "GET")
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return 206, content[int(span[1]) : int(span[2] or len(content)) + 1], headers
        return 200, content, headers

    def as_s3(self, bucket, key, query, body):
        server = self.server

        def error(status, code):
            sent = escape(self.headers.get("Authorization", ""))
            return status, f"<Error><Code>{code}</Code><Message>{code} {sent}</Message></Error>"

        if server.failure:
            return error(server.failure, "AccessDenied" if server.failure == 403 else "Outage")
        if bucket != BUCKET:
            return error(404, "NoSuchBucket")
        if not key:
            keys, folders = server.below(query.get("prefix", ""), query.get("delimiter"))
            entries = [
                f"<Contents><Key>{escape(key)}</Key><Size>{len(server.objects[key])}</Size>"
                f"<LastModified>{server.date(key)}</LastModified></Contents>"
                for key in keys
            ]
            entries += [
                f"<CommonPrefixes><Prefix>{escape(name)}</Prefix></CommonPrefixes>"
                for name in folders
            ]
            count = f"<KeyCount>{len(entries)}</KeyCount>"
            return 200, f"<ListBucketResult>{count}{''.join(entries)}</ListBucketResult>"
        if "uploads" in query:
            server.parts[upload := str(next(server.ids))] = {}
            return 200, f"<Result><UploadId>{upload}</UploadId></Result>"
        if "partNumber" in query:
            server.parts[query["uploadId"]][int(query["partNumber"])] = body
            return 200, "", {"ETag": '"part"'}
        if "uploadId" in query:
            parts = server.parts.pop(query["uploadId"])
            if self.command == "POST":
                server.put(key, b"".join(parts[number] for number in sorted(parts)))
            return 200, "<Result></Result>"
        if self.command == "PUT":
            if self.headers.get("If-None-Match") == "*" and key in server.objects:
                return error(412, "PreconditionFailed")
            server.put(key, body)
            server.types[key] = self.headers.get("Content-Type")
            return 200, ""
        if self.command == "DELETE":
            server.put(key, None)
            return 204, ""
        return self.content_of(key) if key in server.objects else error(404, "NoSuchKey")

    def as_gcs(self, bucket, key, query, body):
        server = self.server

        def error(status):
            return status, {"error": {"code": status, "message": f"status {status}"}}

        def about(key):
            content = server.objects[key]
            digest = base64.b64encode(hashlib.md5(content).digest()).decode()
            facts = {"size": len(content), "md5Hash": digest, "updated": server.date(key)}
            return {"kind": "storage#object", "name": key, **facts}

        if server.failure:
            return error(server.failure)
        if bucket != BUCKET:
            return error(404)
        if key is None:
            return 200, {"kind": "storage#bucket", "name": bucket}
        if "upload_id" in query:
            key, content = server.parts[query["upload_id"]]
            content += body
            if not self.headers["Content-Range"].endswith(f"/{len(content)}"):
                return 308, "", {"Range": f"bytes=0-{len(content) - 1}"}
            server.put(key, bytes(content))
            return 200, about(key)
        if query.get("uploadType") == "resumable":
            server.parts[upload := str(next(server.ids))] = json.loads(body)["name"], bytearray()
            place = f"{server.address}/upload/storage/v1/b/{bucket}/o?upload_id={upload}"
            return 200, "", {"Location": place}
        if self.command == "POST":
            boundary = b"\n" + body.partition(b"\n")[0]
            head, content = (part.partition(b"\n\n")[2] for part in body.split(boundary)[:2])
            key = json.loads(head)["name"]
            if query.get("ifGenerationMatch") == "0" and key in server.objects:
                return error(412)
            server.put(key, content)
            server.types[key] = re.findall(rb"Content-Type: (\S+)", body)[1].decode()
            return 200, about(key)
        if not key:
            keys, folders = server.below(query.get("prefix", ""), query.get("delimiter"))
            return 200, {
                "kind": "storage#objects",
                "items": [*map(about, keys)],
                "prefixes": folders,
            }
        if key not in server.objects:
            return error(404)
        if self.command == "DELETE":
            server.put(key, None)
            return 204, ""
        return self.content_of(key) if query.get("alt") == "media" else (200, about(key))
