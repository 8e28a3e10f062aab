"""Requests for one token, sent before the load to learn something of the server."""

import asyncio
import os

import orjson

from treeplay.replay.send.client import Client, ClientSetup, Exchange
from treeplay.replay.send.messages import Ending, Job
from treeplay.servers.discovery import Server
from treeplay.settings import Settings


class Prober:
    def __init__(self, settings: Settings, server: Server, timeout_s: float, name: str) -> None:
        setup = ClientSetup(
            server.endpoints[:1],
            None,
            settings.api,
            min(settings.request_timeout, timeout_s),
            reuses_connections=server.dialect.reuses_connections,
        )
        self._client = Client(setup)
        self._name = name
        self.sent = 0

    async def ask(self, fields: bytes, prompt: object, tokens: int = 1) -> Ending:
        self.sent += 1
        headers = {"X-Request-ID": f"{self._name}-{self.sent}-{os.urandom(6).hex()}"}
        job = Job(0, 0, headers, fields, orjson.dumps(prompt), tokens)
        exchange = Exchange(self._client, job, lambda _: None)
        # In a task of its own, since an exchange absorbs its cancellation.
        return await asyncio.shield(asyncio.create_task(exchange.run()))

    def close(self) -> None:
        self._client.close()
