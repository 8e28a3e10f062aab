"""What stops a run of treeplay's but not one of the harness's, and so must not stop this one."""

import os
from collections.abc import Callable

from treeplay.errors import InputError
from treeplay.option import Given
from treeplay.servers.endpoint import parse_endpoint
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
