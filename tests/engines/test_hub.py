"""Repos, through the real client against a stand-in for the hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.tiny_gguf import write_llama

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        if self.path.startswith("/api/models/some/model/tree/"):
            entries = [{"type": "file", "path": n, "size": len(files[n]), "oid": ""} for n in files]
            body = json.dumps(entries).encode()
        else:
            body = files.get(self.path.rpartition("/")[2])
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("Content-Length", len(body or b""))
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(python, tmp_path):
    """Serves `hub.folder` as some/model; `hub.generate` runs the command on it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:

        def generate(*flags):
            server.requests = []
            return python(
                *["-m", "logitkit", "generate", "hi", "--max-tokens", "2", "-m", "some/model"],
                *flags,
                HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}",
                HF_HOME=tmp_path / "hf",
                HF_HUB_CACHE=tmp_path / "hf" / "hub",
                HF_HUB_OFFLINE=0,
                HF_TOKEN="",
                LOGITKIT_CACHE=tmp_path / "cache",
                no_proxy="127.0.0.1",
            )

        server.generate, server.folder = generate, tmp_path / "repo"
        server.folder.mkdir()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def assert_second_run_is_offline(hub, *flags):
    first = hub.generate(*flags)
    assert first.returncode == 0, first.stderr.decode()
    assert hub.requests
    second = hub.generate(*flags)
    assert (second.returncode, second.stderr, hub.requests) == (0, b"", [])


def test_gguf_repo(hub):
    write_llama(hub.folder / "small.gguf")
    write_llama(hub.folder / "split.gguf", split_max_tensors=6)
    assert b"--file: small.gguf, split-00001-of-00002.gguf" in hub.generate().stderr
    assert_second_run_is_offline(hub, "--file", "split-00001-of-00002.gguf")

    assert hub.generate("--file", "small.gguf", "--revision", "v2").returncode == 0
    assert "/some/model/resolve/v2/small.gguf" in hub.requests

    absent = hub.generate("--file", "absent.gguf")
    assert (absent.returncode, absent.stderr.count(b"\n")) == (1, 1)
    assert b"did not give absent.gguf" in absent.stderr


def test_sharded_safetensors_repo(hub, save_tiny_checkpoint):
    save_tiny_checkpoint(hub.folder, max_shard_size="100KB")
    assert_second_run_is_offline(hub)


def test_refused_before_the_weights_are_fetched(hub, save_tiny_checkpoint):
    save_tiny_checkpoint(hub.folder, attention_bias=True)
    assert b"attention_bias" in hub.generate().stderr
    assert not [path for path in hub.requests if "safetensors" in path]
