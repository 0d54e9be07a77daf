"""Downloads from a mock hub on loopback."""

import hashlib
import json
import shutil
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

import huggingface_hub
import numpy as np
import pytest
from model_files import LLAMA, raw_gguf, write_folder, write_gguf

NAME = "owner/repo"
COMMIT = "c0" * 20
PAGE = 3


def listing_entry(path, data):
    entry = {"type": "file", "path": path, "size": len(data)}
    entry["oid"] = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    if not path.endswith(".json"):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return entry


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, status, body=b"", headers=None, sent=None):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        path = unquote(url.path)
        self.server.requests.append((self.path, self.headers))
        if self.server is hub.storage:
            self.send_file(hub, hub.files[path[1:]])
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.answer(401)
        elif path == f"/api/models/{NAME}/revision/main":
            self.answer(200, json.dumps({"id": NAME, "sha": hub.commit}).encode())
        elif path == f"/api/models/{NAME}/tree/{COMMIT}":
            start = int(parse_qs(url.query).get("cursor", [0])[0])
            entries = [listing_entry(*file) | hub.lies for file in hub.files.items()]
            link = {"Link": f'<{hub.url}{path}?cursor={start + PAGE}>; rel="next"'} if entries[start + PAGE :] else {}
            self.answer(200, json.dumps(entries[start : start + PAGE]).encode(), link)
        elif path.startswith(f"/{NAME}/resolve/") and (name := path.split("/", 5)[5]) in hub.files:
            entry = listing_entry(name, hub.files[name])
            headers = {"X-Repo-Commit": COMMIT, "ETag": entry.get("lfs", entry)["oid"], "X-Linked-Size": entry["size"]}
            if "lfs" in entry:
                self.answer(302, headers=headers | {"Location": f"{hub.storage.url}/{quote(name)}?signature=a%2Fb"})
            elif not url.query:
                self.answer(307, headers={"Location": f"{url.path}?moved=1"})
            else:
                self.answer(200, hub.files[name], headers)
        else:
            self.answer(404)

    do_HEAD = do_GET

    def do_CONNECT(self):
        self.server.requests.append((self.path, self.headers))
        self.answer(403)

    def send_file(self, hub, data):
        first = int(self.headers["Range"][6:-1]) if self.headers["Range"] and hub.serves_ranges else 0
        sent = hub.cuts.pop(0) if hub.cuts else None
        headers = {"Content-Range": f"bytes {first}-{len(data) - 1}/{len(data)}"} if first else {}
        self.answer(206 if first else 200, hub.garble(data)[first:], headers, sent)


class Hub:
    """An endpoint, and a server at another port to which it redirects for large files."""

    def __init__(self, home):
        self.files, self.token, self.commit, self.lies = {}, None, COMMIT, {}
        self.cuts, self.serves_ranges, self.garble = [], True, bytes
        self.endpoint, self.storage = self.serve(), self.serve()
        self.url = self.endpoint.url
        self.cache = home / "hub"
        self.env = {"HF_HOME": str(home), "HF_ENDPOINT": self.url + "/"}

    def serve(self):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub, server.requests, server.url = self, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    def publish(self, folder):
        self.files = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}

    def cached(self):
        snapshot = self.cache / "models--owner--repo/snapshots" / COMMIT
        return {str(path.relative_to(snapshot)): path.read_bytes() for path in snapshot.rglob("*") if path.is_file()}


@pytest.fixture
def hub(tmp_path):
    hub = Hub(tmp_path / "home")
    hub.publish(write_folder(tmp_path / "model", LLAMA))
    yield hub
    for server in [hub.endpoint, hub.storage]:
        server.shutdown()
        server.server_close()


def tagged(name):
    return raw_gguf([(name, 0, [1], bytes(4))])


def test_downloads_what_the_model_needs_and_then_stays_off_the_network(hub, tmp_path, report):
    hub.publish(write_folder(tmp_path / "sharded", LLAMA, shards=2))
    needed = dict(hub.files)
    hub.files |= {"pytorch_model.bin": b"x", "consolidated.safetensors": b"y", "model.gguf": b"z"}
    assert report(NAME, env=hub.env)["tensors"] == report(tmp_path / "sharded")["tensors"]
    assert hub.cached() == needed
    hub.endpoint.requests.clear()
    assert report(NAME, env=hub.env)["metadata"]["general.name"] == "repo"
    assert not hub.endpoint.requests


def test_huggingface_hub_reads_our_cache(hub, report):
    report(NAME, env=hub.env)
    snapshot = Path(huggingface_hub.snapshot_download(NAME, cache_dir=hub.cache, local_files_only=True))
    assert {path.name: path.read_bytes() for path in snapshot.iterdir()} == hub.files
    scan = huggingface_hub.scan_cache_dir(hub.cache)
    assert (scan.warnings, scan.size_on_disk) == ([], sum(map(len, hub.files.values())))


@pytest.mark.parametrize("listed", [True, False])
def test_we_read_the_cache_of_huggingface_hub(hub, report, listed):
    options = {"cache_dir": hub.cache, "endpoint": hub.url, "token": False}
    if listed:
        huggingface_hub.snapshot_download(NAME, **options)
    for name in hub.files:
        huggingface_hub.hf_hub_download(NAME, name, **options)
    hub.storage.requests.clear()
    assert report(NAME, env={"HF_HUB_CACHE": str(hub.cache), "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "1"})["tensors"]
    assert report(NAME, env=hub.env)["tensors"]
    assert not hub.storage.requests


def test_chooses_a_gguf_file_by_its_type(hub, report, refuses):
    names = ["m-Q4_K_M.gguf", "m-BF16.gguf", "m.F16.gguf", "mmproj-F16.gguf", "m-Q2_K_L.gguf", "a b/m+#-UD-Q2_K.gguf"]
    hub.files = {name: tagged(name) for name in names}
    for quant, index in [("", 0), (":bf16", 1), (":F16", 2), (":mmproj-F16.gguf", 3), (":Q2_K_L", 4), (":Q2_K", 5)]:
        assert report(NAME + quant, env=hub.env)["tensors"][0]["name"] == names[index]
    refuses("m-BF16.gguf, m-Q2_K_L.gguf", "inspect", f"{NAME}:Q8_0", env=hub.env)


def test_only_a_numbered_name_is_a_part(hub, report, refuses):
    whole = "Best-of-7B-Q4_K_M.gguf"
    hub.files = {name: tagged(name) for name in [whole, "m-Q8_0-00001-of-00002.gguf"]}
    assert report(NAME, env=hub.env)["tensors"][0]["name"] == whole
    refuses("lacks a part", "inspect", f"{NAME}:Q8_0", env=hub.env)


def test_downloads_every_part_of_a_split_file(hub, tmp_path, report):
    (tmp_path / "split").mkdir()
    write_gguf(tmp_path / "split/m-Q8_0.gguf", {name: np.zeros(4, np.float32) for name in "abc"}, split_max_tensors=1)
    hub.publish(tmp_path / "split")
    assert [tensor["name"] for tensor in report(f"{NAME}:q8_0", env=hub.env)["tensors"]] == ["a", "b", "c"]


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_resumes_a_broken_transfer(hub, report, serves_ranges):
    hub.cuts, hub.serves_ranges = [1000, 5000], serves_ranges
    report(NAME, env=hub.env)
    ranges = [headers["Range"] for _, headers in hub.storage.requests]
    assert ranges == [None, "bytes=1000-", "bytes=6000-" if serves_ranges else "bytes=5000-"]
    assert hub.cached() == hub.files


def test_resumes_in_a_later_run(hub, report, refuses):
    hub.cuts = [1000, 0, 0, 0]
    refuses("the same command will resume", "inspect", NAME, env=hub.env)
    report(NAME, env=hub.env)
    assert hub.storage.requests[-1][1]["Range"] == "bytes=1000-"
    assert hub.cached() == hub.files


def test_two_processes_share_one_download(hub, report):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: report(NAME, env=hub.env)["tensors"], range(2))
    assert first == second
    assert len(hub.storage.requests) == 1


def test_discards_a_file_with_the_wrong_digest(hub, report, refuses):
    hub.garble = lambda data: data[:-1] + bytes([data[-1] ^ 1])
    refuses("wrong digest", "inspect", NAME, env=hub.env)
    assert list(hub.cached()) == ["config.json"]
    hub.garble = bytes
    report(NAME, env=hub.env)
    assert hub.cached() == hub.files


def test_refuses_an_unsupported_model_before_its_weights(hub, refuses):
    hub.files["config.json"] = json.dumps(LLAMA | {"num_experts": 8}).encode()
    refuses("mixture of experts", "inspect", NAME, env=hub.env)
    assert not hub.storage.requests


@pytest.mark.parametrize("from_file", [True, False])
def test_shows_the_token_to_the_endpoint_alone(hub, report, refuses, from_file):
    hub.token = "made-up"
    refuses("set HF_TOKEN", "inspect", NAME, env=hub.env)
    hub.cache.mkdir(parents=True, exist_ok=True)
    (hub.cache.parent / "token").write_text("made-up\r\n" if from_file else "outdated")
    report(NAME, env=hub.env | ({} if from_file else {"HF_TOKEN": "made-up"}))
    assert [headers["Authorization"] for _, headers in hub.storage.requests] == [None]


def test_nothing_that_the_hub_says_leads_out_of_the_cache(hub, tmp_path, refuses):
    before = set(tmp_path.rglob("*"))
    hub.files = {name: tagged("x") for name in ["../../../../out.gguf", f"{tmp_path}/out.gguf", "a/../../out.gguf"]}
    refuses("no GGUF file", "inspect", NAME, env=hub.env)
    hub.files, hub.lies = {"m.gguf": tagged("x")}, {"lfs": {"oid": "../../../out"}}
    refuses("no valid digest", "inspect", NAME, env=hub.env)
    hub.commit = "../../../out"
    refuses("no valid commit", "inspect", NAME, env=hub.env)
    assert set(tmp_path.rglob("*")) == before


def test_goes_through_a_proxy_unless_told_not_to(hub, report, refuses):
    proxy = hub.url.replace("//", "//user:p%40ss@")
    report(NAME, env=hub.env | {"http_proxy": proxy, "no_proxy": f"localhost, {urlsplit(hub.storage.url).netloc}"})
    assert all(path.startswith(hub.url) for path, _ in hub.endpoint.requests)
    assert hub.endpoint.requests[0][1]["Proxy-Authorization"] == "Basic dXNlcjpwQHNz"
    assert [path for path, _ in hub.storage.requests] == ["/model.safetensors?signature=a%2Fb"]

    secure = {"HF_ENDPOINT": hub.storage.url.replace("http", "https"), "HTTPS_PROXY": proxy, "HF_TOKEN": "made-up"}
    refuses("did not provide it", "inspect", "owner/other", env=hub.env | secure)
    path, headers = hub.endpoint.requests[-1]
    assert (path, headers["Authorization"]) == (urlsplit(hub.storage.url).netloc, None)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl program")
def test_https_needs_a_trusted_certificate_for_the_host(hub, tmp_path, report, refuses):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=mock -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    hub.endpoint.socket = context.wrap_socket(hub.endpoint.socket, server_side=True)
    hub.url = hub.url.replace("http", "https")
    untrusting = hub.env | {"HF_ENDPOINT": hub.url}
    trusting = untrusting | {"SSL_CERT_FILE": str(certificate)}
    refuses("verification failed", "inspect", NAME, env=untrusting)
    refuses(
        "verification failed",
        "inspect",
        NAME,
        env=trusting | {"HF_ENDPOINT": hub.url.replace("127.0.0.1", "localhost")},
    )
    assert not hub.endpoint.requests
    report(NAME, env=trusting)
    assert hub.cached() == hub.files


def test_says_why_a_name_gives_no_model(hub, refuses):
    refuses("HF_HUB_OFFLINE is set", "inspect", NAME, env=hub.env | {"HF_HUB_OFFLINE": "True"})
    for path in ["models/typo.gguf", "./models/typo", "typo"]:
        refuses(f"cannot open {path}", "inspect", path, env=hub.env)
    assert not hub.endpoint.requests
    refuses("answered 404", "inspect", "owner/absent", env=hub.env)
