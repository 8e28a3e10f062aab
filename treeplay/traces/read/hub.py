"""This module gets files from the Hugging Face hub or from its local cache.

These functions raise the errors of the hub library's HTTP client, whose types vary by version.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import get_ident

import huggingface_hub as hub
from huggingface_hub.utils.tqdm import tqdm

from treeplay import traces

_LISTING_TIMEOUT_S = 10.0  # The library sets no timeout for this call.
_LOGGERS = ("huggingface_hub.file_download", "huggingface_hub.utils._http")


def model_file(repo: str, file: str) -> Path | None:
    """Return the cached copy of a model's file, or download it. Return None if the hub lacks it."""
    if isinstance(path := hub.try_to_load_from_cache(repo, file), str):
        return Path(path)
    with _logging_suppressed():
        return download(repo, file, "model") if hub.file_exists(repo, file) else None


def dataset_files(repo: str, revision: str | None) -> dict[str, Callable[[], Path]]:
    """Map each file's name to a function that fetches it. Offline, list only the cached files."""
    if hub.constants.HF_HUB_OFFLINE:
        # Without the pattern, the library refuses a copy that lacks only a README.
        folder = hub.snapshot_download(
            repo, repo_type="dataset", revision=revision, allow_patterns="*.jsonl*"
        )
        paths = filter(Path.is_file, Path(folder).rglob("*"))
        return {path.relative_to(folder).as_posix(): path.absolute for path in paths}
    with _logging_suppressed():
        info = hub.dataset_info(repo, revision=revision, timeout=_LISTING_TIMEOUT_S)
    names = [file.rfilename for file in info.siblings or []]
    return {name: partial(download, repo, name, "dataset", revision) for name in names}


def status_of(error: Exception) -> int | None:
    """Return the HTTP status of an error, if it has one.

    Report only the status and the error's type. Its text may contain a URL with a password.
    """
    return getattr(getattr(error, "response", None), "status_code", None)


def download(repo: str, file: str, repo_type: str, revision: str | None = None) -> Path:
    bar = None if traces.shows_downloads else _NoBar
    with _logging_suppressed():
        path = hub.hf_hub_download(
            repo, file, repo_type=repo_type, revision=revision, tqdm_class=bar
        )
    return Path(path)


class _NoBar(tqdm):
    def __init__(self, **options: object) -> None:
        super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]


@contextmanager
def _logging_suppressed() -> Iterator[None]:
    """Drop the library's log messages in this thread. Its own switches affect the whole process."""
    thread = get_ident()

    def should_log(record: logging.LogRecord) -> bool:
        return traces.shows_downloads or record.thread != thread

    for name in _LOGGERS:
        logging.getLogger(name).addFilter(should_log)
    try:
        yield
    finally:
        for name in _LOGGERS:
            logging.getLogger(name).removeFilter(should_log)
