"""This module sends small requests before the load, to find out how the server behaves."""

import asyncio
import os

from treeplay.replay.send.client import Client, ClientSetup, Exchange
from treeplay.replay.send.messages import Ending, Job
from treeplay.servers.discovery.server import Server
from treeplay.settings import Settings


class Prober:
    def __init__(
        self, settings: Settings, server: Server, timeout_s: float, id_prefix: str
    ) -> None:
        setup = ClientSetup(
            server.endpoints[:1],
            None,
            settings.api,
            min(settings.request_timeout, timeout_s),
            reuses_connections=server.dialect.reuses_connections,
        )
        self._client = Client(setup)
        self._id_prefix = id_prefix
        self.sent = 0

    async def send(self, fields: bytes, prompt: object, output_tokens: int = 1) -> Ending:
        self.sent += 1
        headers = {"X-Request-ID": f"{self._id_prefix}-{self.sent}-{os.urandom(6).hex()}"}
        job = Job(0, 0, headers, fields, self._client.api.encode_prompt(prompt), output_tokens)
        exchange = Exchange(self._client, job, lambda _: None)
        # An exchange swallows a cancellation, so it runs in its own task and Ctrl-C reaches ours.
        return await asyncio.shield(asyncio.create_task(exchange.run()))

    def close(self) -> None:
        self._client.close()
