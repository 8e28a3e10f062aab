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


def cached(repo: str, file: str, kind: str = "model", revision: str | None = None) -> Path | None:
    path = hub.try_to_load_from_cache(repo, file, repo_type=kind, revision=revision)
    return Path(path) if isinstance(path, str) else None


def is_known_absent(model: str, file: str) -> bool:
    """The cache remembers that the hub had no such file."""
    return hub.try_to_load_from_cache(model, file) is hub._CACHED_NO_EXIST


def fetch(repo: str, file: str, kind: str = "model", revision: str | None = None) -> Path:
    """The hub's copy, or the cache's if the hub does not offer one."""
    try:
        _ask_for(hub.hf_hub_url(repo, file, repo_type=kind, revision=revision))
    except Exception:
        if path := cached(repo, file, kind, revision):
            return path
        raise
    return _download(repo, file, kind, revision)


def dataset_files(repo: str, revision: str | None = None) -> dict[str, Callable[[], Path]]:
    """How to get each file, by name. If the hub lists none, those in the cache."""
    try:
        with _hushed():
            info = hub.dataset_info(repo, revision=revision, timeout=ANSWER_TIMEOUT_S)
    except Exception as error:
        try:
            folder = _cached_dataset(repo, revision)
        except Exception:
            raise error from None
        paths = filter(Path.is_file, folder.rglob("*"))
        return {path.relative_to(folder).as_posix(): path.absolute for path in paths}
    names = [file.rfilename for file in info.siblings or []]
    return {name: partial(_download, repo, name, "dataset", revision) for name in names}


def _cached_dataset(repo: str, revision: str | None) -> Path:
    """The library refuses a copy that lacks any file that is asked for, such as a README."""
    find = partial(
        hub.snapshot_download, repo, repo_type="dataset", revision=revision, local_files_only=True
    )
    try:
        return Path(find(allow_patterns="*.jsonl*"))
    except FileNotFoundError:
        folder = Path(find(ignore_patterns="*"))
    if traces.shows_downloads:
        logging.getLogger(__name__).warning(
            "%s: the hub is out of reach, and only some of its traces are cached", repo
        )
    return folder


def status_of(error: Exception) -> int | None:
    """Report this and the error's type, never its text: that can hold a URL with a password."""
    return getattr(getattr(error, "response", None), "status_code", None)


def _download(repo: str, file: str, kind: str, revision: str | None) -> Path:
    bar = None if traces.shows_downloads else _NoBar
    with _hushed():
        path = hub.hf_hub_download(repo, file, repo_type=kind, revision=revision, tqdm_class=bar)
    return Path(path)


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
