"""Count tokens with a tokenizer.json. That file is data: no code of the model's is ever run."""

from pathlib import Path

from treeplay.errors import InputError

FILE_NAME = "tokenizer.json"
_IN_ITS_PLACE = "tiktoken.model"  # as Kimi has; only the model's own code can read it
BATCH_TEXTS = 1024  # encodings are large, so few are held at a time
WHAT_TO_GIVE = f"give --tokenizer a folder or a hub model that has a {FILE_NAME}"


class Tokenizer:
    def __init__(self, path: Path) -> None:
        import tokenizers

        loaded = tokenizers.Tokenizer.from_file(str(path))
        if hasattr(loaded, "compile"):  # tokenizers 1.0 and later
            loaded.truncation = loaded.padding = None
            self._encode = loaded.compile().encode_batch
        else:
            loaded.no_truncation()
            loaded.no_padding()
            self._encode = loaded.encode_batch_fast

    def count(self, texts: list[str]) -> list[int]:
        """The tokens of each text, without those that a model adds around it."""
        counts: list[int] = []
        for start in range(0, len(texts), BATCH_TEXTS):
            batch = texts[start : start + BATCH_TEXTS]
            counts += map(len, self._encode(batch, add_special_tokens=False))
        return counts


def load_tokenizer(name: str) -> Tokenizer:
    """`name` is a local folder or file, or else a model on the Hugging Face hub."""
    try:
        return Tokenizer(_local_file(name) or _hub_file(name))
    except InputError:
        raise
    except Exception as error:  # tokenizers 0.x raises nothing narrower
        raise InputError(f"tokenizer {name}: cannot be read ({error}); {WHAT_TO_GIVE}") from error


def _local_file(name: str) -> Path | None:
    path = Path(name).expanduser()
    if path.is_dir():
        if not (path / FILE_NAME).is_file():
            raise InputError(f"tokenizer {name}: the folder has no {FILE_NAME}; {WHAT_TO_GIVE}")
        return path / FILE_NAME
    if path.is_file():
        return path
    if name.startswith(("/", ".", "~")) or name.endswith(".json") or name.count("/") > 1:
        raise InputError(
            f"tokenizer {name}: no such file or folder on this machine; {WHAT_TO_GIVE}"
        )
    return None


def _hub_file(name: str) -> Path:
    from huggingface_hub.errors import EntryNotFoundError  # slow to import

    from treeplay.traces import hub

    try:
        if path := hub.cached(name, FILE_NAME):
            return path
        # Where the cache can tell, an offline node need not wait for the hub.
        if hub.is_known_absent(name, FILE_NAME) or hub.cached(name, _IN_ITS_PLACE):
            raise EntryNotFoundError(FILE_NAME)
        return hub.fetch(name, FILE_NAME)
    except Exception as error:
        if isinstance(error, EntryNotFoundError) and not isinstance(error, FileNotFoundError):
            reason = f"the model has no {FILE_NAME}"
        elif status := hub.status_of(error):
            reason = f"the hub answers {status} for its {FILE_NAME} (a gated model needs HF_TOKEN)"
        elif isinstance(error, ValueError):
            reason = "it is neither a local path nor a hub name"
        else:
            reason = f"it is not cached, and the hub cannot be reached ({type(error).__name__})"
        raise InputError(f"tokenizer {name}: {reason}; {WHAT_TO_GIVE}") from error
