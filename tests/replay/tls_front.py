"""This TLS proxy logs the sender of each request, and a digest of its body.

usage: python tls_front.py HOST PORT SERVER_PORT CERTIFICATE KEY LOG
"""

import asyncio
import contextlib
import hashlib
import re
import ssl
import sys


async def copy(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(1 << 16):
            writer.write(data)


async def main(host, port, server_port, certificate, key, log):
    async def serve(reader, writer):
        replies, server = await asyncio.open_connection(host, server_port)
        copying = asyncio.create_task(copy(replies, writer))
        with contextlib.suppress(EOFError, OSError), contextlib.closing(server):
            while head := await reader.readuntil(b"\r\n\r\n"):
                length = re.search(rb"(?i)content-length: (\d+)", head)
                body = await reader.readexactly(int(length[1]) if length else 0)
                if b"User-Agent: treeplay" in head and b'"stream":true' in body:
                    sender = writer.get_extra_info("peername")[0]
                    print(sender, hashlib.sha256(body).hexdigest(), file=log, flush=True)
                server.write(head + body)
        await copying

    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate, key)
    front = await asyncio.start_server(serve, host, port, ssl=tls)
    print("listening", flush=True)
    await front.serve_forever()


if __name__ == "__main__":
    with open(sys.argv[-1], "a") as file:  # noqa: PTH123
        asyncio.run(main(*sys.argv[1:-1], file))
