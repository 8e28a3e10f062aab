"""Files from the Hugging Face hub or its cache. An offline node is told so within seconds.

The errors are those of the hub library's HTTP client, which varies by version.
"""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import Thread, get_ident

import huggingface_hub as hub
from huggingface_hub.utils.tqdm import tqdm

from treeplay import traces

ANSWER_TIMEOUT_S = 5.0
_LOGGERS = ("huggingface_hub.file_download", "huggingface_hub.utils._http")


def cached(repo: str, file: str, kind: str = "model") -> Path | None:
    path = hub.try_to_load_from_cache(repo, file, repo_type=kind)
    return Path(path) if isinstance(path, str) else None


def fetch(repo: str, file: str, kind: str = "model") -> Path:
    """The hub's copy, or the cache's if the hub does not offer one."""
    try:
        _ask_for(hub.hf_hub_url(repo, file, repo_type=kind))
    except Exception:
        if path := cached(repo, file, kind):
            return path
        raise
    return _download(repo, file, kind)


def dataset_files(repo: str) -> dict[str, Callable[[], Path]]:
    """How to get each file, by name. If the hub lists none, those in the cache."""
    try:
        with _hushed():
            listing = hub.dataset_info(repo, timeout=ANSWER_TIMEOUT_S).siblings or []
    except Exception as error:
        try:
            folder = Path(hub.snapshot_download(repo, repo_type="dataset", local_files_only=True))
        except Exception:
            raise error from None
        paths = filter(Path.is_file, folder.rglob("*"))
        return {path.relative_to(folder).as_posix(): path.absolute for path in paths}
    return {f.rfilename: partial(_download, repo, f.rfilename, "dataset") for f in listing}


def status_of(error: Exception) -> int | None:
    """Report this and the error's type, never its text: that can hold a URL with a password."""
    return getattr(getattr(error, "response", None), "status_code", None)


def _download(repo: str, file: str, kind: str) -> Path:
    bar = None if traces.shows_downloads else _NoBar
    with _hushed():
        return Path(hub.hf_hub_download(repo, file, repo_type=kind, tqdm_class=bar))


def _ask_for(url: str) -> None:
    """Fail soon on an offline node, where a download retries for minutes and DNS may hang."""
    answer: Future[object] = Future()

    def ask() -> None:
        try:
            with _hushed():
                answer.set_result(hub.get_hf_file_metadata(url, timeout=ANSWER_TIMEOUT_S))
        except Exception as error:
            answer.set_exception(error)

    Thread(target=ask, daemon=True).start()
    answer.result(ANSWER_TIMEOUT_S)


class _NoBar(tqdm):
    def __init__(self, **options: object) -> None:
        super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]


@contextmanager
def _hushed() -> Iterator[None]:
    """Drop what the library logs in this thread. Its own switches hold for the whole process."""
    thread = get_ident()

    def passes(record: logging.LogRecord) -> bool:
        return traces.shows_downloads or record.thread != thread

    for name in _LOGGERS:
        logging.getLogger(name).addFilter(passes)
    try:
        yield
    finally:
        for name in _LOGGERS:
            logging.getLogger(name).removeFilter(passes)
