"""This module counts tokens with a tokenizer.json. It never runs a model's own code."""

from pathlib import Path

import orjson

from treeplay.errors import InputError
from treeplay.traces.text.source import CHAT_TOKEN

FILE_NAME = "tokenizer.json"
BATCH_TEXTS = 1024  # Encodings are large, so only this many are held at a time.


class TokenizerError(InputError):
    """A tokenizer cannot be loaded."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)  # Pickle rebuilds the error from these in another process.
        self.problem = f"tokenizer {name}: {reason}"

    def __str__(self) -> str:
        return f"{self.problem}; give --tokenizer a folder or a hub model that has a {FILE_NAME}"


class Tokenizer:
    def __init__(self, path: Path) -> None:
        import tokenizers

        self._path = path
        loaded = tokenizers.Tokenizer.from_file(str(path))
        if hasattr(loaded, "compile"):  # tokenizers 1.0 and later
            loaded.truncation = loaded.padding = None
            self._encode = loaded.compile().encode_batch
        else:
            loaded.no_truncation()
            loaded.no_padding()
            self._encode = loaded.encode_batch_fast

    def count(self, texts: list[str]) -> list[int]:
        """Return each text's token count, without the special tokens that a model adds."""
        counts: list[int] = []
        for start in range(0, len(texts), BATCH_TEXTS):
            batch = texts[start : start + BATCH_TEXTS]
            counts += map(len, self._encode(batch, add_special_tokens=False))
        return counts

    def special_tokens(self) -> list[str]:
        """Return the added tokens that a server acts on. Others, like HTML tags, are plain."""
        added = orjson.loads(self._path.read_bytes()).get("added_tokens") or []
        return [
            token["content"]
            for token in added
            if token["content"].strip()[1:]  # A space cannot split a single character.
            and (token.get("special") or CHAT_TOKEN.fullmatch(token["content"]))
        ]


def load_tokenizer(name: str) -> Tokenizer:
    """Load a tokenizer from a local folder or file, or else from the Hugging Face hub."""
    try:
        return Tokenizer(_local_file(name) or _hub_file(name))
    except InputError:
        raise
    except Exception as error:  # tokenizers 0.x raises a plain Exception.
        raise TokenizerError(name, f"cannot be read ({error})") from error


def _local_file(name: str) -> Path | None:
    path = Path(name).expanduser()
    if path.is_dir():
        if not (path / FILE_NAME).is_file():
            raise TokenizerError(name, f"the folder has no {FILE_NAME}")
        return path / FILE_NAME
    if path.is_file():
        return path
    if name.startswith(("/", ".", "~")) or name.endswith(".json") or name.count("/") > 1:
        raise TokenizerError(name, "no such file or folder on this machine")
    return None


def _hub_file(name: str) -> Path:
    from treeplay.traces.read import hub  # The hub library is slow to import.

    try:
        path = hub.model_file(name, FILE_NAME)
    except Exception as error:
        if status := hub.status_of(error):
            reason = f"the hub answers {status} for its {FILE_NAME} (a gated model needs HF_TOKEN)"
        elif isinstance(error, ValueError):
            reason = "it is neither a local path nor a hub name"
        else:
            reason = (
                f"its {FILE_NAME} is not cached, and the hub cannot be reached "
                f"({type(error).__name__}; HF_HUB_OFFLINE=1 skips the wait)"
            )
        raise TokenizerError(name, reason) from error
    if path is None:
        raise TokenizerError(
            name, f"the hub has no such model with a {FILE_NAME} (a private one needs HF_TOKEN)"
        )
    return path
