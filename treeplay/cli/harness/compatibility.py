"""Make `treeplay profile` go on where a plain run would stop but the harness would not."""

import os
from collections.abc import Callable

from treeplay.option import ParsedOptions
from treeplay.servers.endpoint import parse_endpoint
from treeplay.traces.text.tokenizer import TokenizerError, load_tokenizer


def bypass_proxy(given: ParsedOptions) -> None:
    """Add the servers to no_proxy. The harness uses a proxy only for its downloads."""
    hosts = [parse_endpoint(url).url().host or "" for url in given["url"] + given["metrics_url"]]
    no_proxy_hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if no_proxy_hosts != "*":
        os.environ["no_proxy"] = ",".join(filter(None, [no_proxy_hosts, *hosts]))


def drop_unusable_tokenizer(given: ParsedOptions, note: Callable[[str], None]) -> None:
    """Let the server count tokens if the tokenizer cannot be loaded.

    The harness can run a model's own tokenizer code, which treeplay does not.
    """
    if not given.get("tokenizer"):
        return
    try:
        load_tokenizer(given["tokenizer"])
    except TokenizerError as error:
        note(f"treeplay: {error.problem}; the server will count instead")
        del given["tokenizer"]
