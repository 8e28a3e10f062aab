"""Run one point at a time, and leave a result even for one that could not start."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from treeplay.cli import resume
from treeplay.cli.options import Given, settings_for
from treeplay.cli.outputs import write_outputs
from treeplay.errors import InputError
from treeplay.replay import provenance
from treeplay.replay.replayer import NoServer, Replayer
from treeplay.servers.facts import ServerFacts
from treeplay.settings import Settings
from treeplay.store.folder import MANIFEST, FolderWriter, RunFolder
from treeplay.store.state import State

Load = tuple[int | None, float | None]  # conc, rate


class Runner:
    def __init__(self, replayer: Replayer, given: Given) -> None:
        self.replayer = replayer
        self._given = given
        self._has_begun = False

    def settings(self, load: Load) -> Settings:
        first = self.replayer.first_tree
        return settings_for(self._given, *load, bool(first and first.arrival_s is not None))

    def run(self, load: Load, out: Path, salt_suffix: str = "") -> dict[str, Any]:
        settings = self.settings(load)
        with resume.set_aside(out) as attempts:
            if settings.cache_salt:  # or an earlier point or attempt would have warmed the cache
                suffix = salt_suffix + (f"-again-{attempts}" if attempts else "")
                settings = replace(settings, cache_salt=settings.cache_salt + suffix)
            began = time.monotonic()
            try:
                folder = self.replayer.run(settings, out)
            except InputError as error:
                waited_in_vain = 0 < settings.wait_ready <= time.monotonic() - began
                if not (self._has_begun or (isinstance(error, NoServer) and waited_in_vain)):
                    raise
                folder = self._record_failure(settings, out, str(error))
        self._has_begun = True
        return write_outputs(folder)

    def exit_code(self) -> int | None:
        """Of an end that makes further points pointless."""
        if self.replayer.signal:
            return 128 + self.replayer.signal
        if self.replayer.is_key_refused:
            raise InputError("the server refuses the key; check --api-key")
        return None

    def _record_failure(self, settings: Settings, out: Path, why: str) -> RunFolder:
        """A run folder with no requests, so that its result has every key, with null figures."""
        state = State(status="aborted", problems=[why])
        if not (out / MANIFEST).exists():
            manifest = provenance.manifest(settings, ServerFacts(), self.replayer.secrets, None) | {
                "origin_unix": time.time(),
                "workload": dict.fromkeys(("fingerprint", "format", "max_context")) | {"parts": {}},
                "prompts": dict.fromkeys(("sized_by", "tokenizer", "why")),
            }
            FolderWriter(out, manifest).close(state)
        return RunFolder(out)
