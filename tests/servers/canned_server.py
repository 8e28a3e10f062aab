"""Serve fixed replies on a local port. Most of them were captured from real servers."""

import contextlib
from dataclasses import dataclass, field

from aiohttp import web

from tests.support import CAPTURES


def capture(name):
    return (CAPTURES / f"{name}.body").read_text()


@dataclass
class Canned:
    routes: dict
    url: str = ""
    seen: list = field(default_factory=list)  # (method, path with query, Authorization)

    async def handle(self, request):
        """A route's reply is text, JSON, a status, a function, or a list of those in turn."""
        self.seen.append((request.method, request.path_qs, request.headers.get("Authorization")))
        reply = self.routes.get(request.path, self.routes.get("*", 404))
        if isinstance(reply, list):
            reply = reply.pop(0) if len(reply) > 1 else reply[0]
        if callable(reply):
            reply = await reply(request)
        if isinstance(reply, int):
            return web.Response(status=reply)
        if isinstance(reply, dict):
            return web.json_response(reply)
        return web.Response(text=reply) if isinstance(reply, str) else reply


@contextlib.asynccontextmanager
async def canned(routes, host="127.0.0.1", tls=None):
    server = Canned(routes)
    runner = web.ServerRunner(web.Server(server.handle), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, host, 0, ssl_context=tls).start()
    server.url = f"http{'s' if tls else ''}://{host}:{runner.addresses[0][1]}"
    try:
        yield server
    finally:
        await runner.cleanup()
