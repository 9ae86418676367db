"""Servers on a free loopback port, and clients that reach only them."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager

import openai
from prometheus_client.parser import text_string_to_metric_families

from vkq.server import Server, Settings, listen


class Running:
    def __init__(self, port, server=None):
        self.port, self.server = port, server
        self.client = self.client_with("unused")

    def client_with(self, key):
        return openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            api_key=key,
            max_retries=0,
            timeout=60,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def anthropic(self, key="unused"):
        import anthropic

        return anthropic.Anthropic(
            base_url=f"http://127.0.0.1:{self.port}",
            api_key=key,
            max_retries=0,
            timeout=60,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
        )

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def begin(self, body, path="/v1/completions"):
        connection = self.connect()
        connection.request("POST", path, json.dumps(body))
        return connection

    def call(self, method, path, body=None, headers=()):
        with closing(self.connect()) as connection:
            connection.request(method, path, body, dict(headers))
            response = connection.getresponse()
            return response.status, response.read(), response.headers

    def metrics(self):
        families = text_string_to_metric_families(self.call("GET", "/metrics")[1].decode())
        return {
            "/".join([sample.name, *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def wait_for(self, running, waiting):
        def reached():
            now = self.metrics()
            return (now["vkq_requests_running"], now["vkq_requests_waiting"]) == (running, waiting)

        wait_until(reached)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def serving(engine, tokenizer, **settings):
    return running(Server(engine, tokenizer, Settings("tiny", **{"drain_seconds": 0} | settings)))


@contextmanager
def running(server):
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=(listener,), daemon=True)
        thread.start()
        served = Running(listener.getsockname()[1], server)
        try:
            yield served
        finally:
            served.client.close()
            server.drain()
            thread.join(30)
            assert not thread.is_alive()
