"""What stops a run of treeplay's but not one of the harness's, and so must not stop this one."""

import asyncio
import os
from collections.abc import Callable

from treeplay.errors import InputError
from treeplay.option import Given, build
from treeplay.servers.endpoint import Endpoint, endpoints_of, parse_endpoint
from treeplay.servers.fetch import Fetcher, Page
from treeplay.servers.ready import check_reply
from treeplay.settings import Credentials, Settings
from treeplay.traces.text.tokenizer import load_tokenizer


def go_direct(given: Given) -> None:
    """The harness uses no proxy to reach a server, though its downloads do."""
    hosts = [parse_endpoint(url).url().host or "" for url in given["url"] + given["metrics_url"]]
    before = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if before != "*":
        os.environ["no_proxy"] = ",".join(filter(None, [before, *hosts]))


def drop_unusable_tokenizer(given: Given, note: Callable[[str], None]) -> None:
    """The harness can run a model's own tokenizer code. Here the server counts instead."""
    if not given.get("tokenizer"):
        return
    try:
        load_tokenizer(given["tokenizer"])
    except InputError as error:
        note(f"treeplay: {str(error).rpartition(';')[0]}; the server will count instead")
        del given["tokenizer"]


def drop_unreadable_metrics(given: Given) -> list[str]:
    """Gives a warning for each that is dropped. A server that is awaited cannot be asked yet."""
    if given.get("wait_ready") or not (urls := given["metrics_url"]):
        return []
    endpoints = endpoints_of(urls, Settings(), build(Credentials, given))
    fronts = [parse_endpoint(url).address[:2] for url in given["url"]]
    given["metrics_url"], warnings = [], []
    for url, endpoint, page in zip(urls, endpoints, asyncio.run(_ask(endpoints)), strict=True):
        if endpoint.address[:2] in fronts and page.status == 404:
            continue  # a router has no page of its own
        try:
            check_reply(endpoint, page, "--server-metrics")
            given["metrics_url"].append(url)
        except InputError:
            why = f"HTTP {page.status}" if page.status else page.failure
            warnings.append(f"{endpoint.base} cannot be read ({why}), so its series are missing")
    return warnings


async def _ask(endpoints: list[Endpoint]) -> list[Page]:
    fetcher = Fetcher()
    try:
        return await asyncio.gather(*(fetcher.fetch(endpoint, "") for endpoint in endpoints))
    finally:
        await fetcher.close()
