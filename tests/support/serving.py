"""Servers on the loopback address: the command as a process, and the app on a given engine."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import openai
import uvicorn

from logitkit.server.app import Access, make_app
from logitkit.server.exchange import Exchanges
from logitkit.server.models import Models

KEY = "secret"
HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}


class Served:
    def __init__(self, port, process=None):
        self.port, self.process = port, process
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key=KEY,
            max_retries=0,
            timeout=60,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def send(self, path, body=None, headers=HEADERS):
        """An open connection whose reply has not been read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, headers=HEADERS):
        with closing(self.send(path, body, headers)) as connection:
            reply = connection.getresponse()
            is_json = reply.getheader("content-type") == "application/json"
            return reply.status, json.loads(reply.read()) if is_json else reply.read().decode()

    def complete(self, prompt="hi", **fields):
        status, reply = self.ask("/v1/completions", {"prompt": prompt, **fields})
        assert status == 200, reply
        return reply["choices"][0]["text"]

    def wait_for_load(self, count):
        deadline = time.monotonic() + 30
        while self.ask("/health")[1]["choices_in_progress"] != count:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@contextmanager
def command(*flags):
    """Unless the test has ended it, Ctrl-C must, and quietly."""
    arguments = [sys.executable, "-m", "logitkit", "serve", "--port=0", *map(str, flags)]
    variables = os.environ | {"API_KEY": KEY, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=variables) as process:
        try:
            line = process.stderr.readline()
            url = re.fullmatch(r"logitkit: serving at http://127\.0\.0\.1:(\d+)/v1\n", line)
            assert url, line
            with closing((served := Served(int(url[1]), process)).client):
                yield served
            if process.poll() is None:
                process.send_signal(signal.SIGINT)
                assert (process.wait(30), process.stderr.read()) == (130, "")
        finally:
            process.kill()


@contextmanager
def app(engine, max_queue=1024, **defaults):
    models = Models({engine.name: lambda _: (engine, defaults)}, 128)
    application = make_app(models, Exchanges(models, max_queue), Access(KEY, ["127.0.0.1"], []))
    server = uvicorn.Server(
        uvicorn.Config(application, log_level="warning", timeout_graceful_shutdown=1)
    )
    with closing(models), socket.create_server(("127.0.0.1", 0)) as listener:
        served = Served(listener.getsockname()[1])
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            with closing(served.client):
                yield served
        finally:
            server.should_exit = True
            thread.join()
