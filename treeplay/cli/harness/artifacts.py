"""The harness's artifact folder, with treeplay's run folder inside it."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path

from treeplay.errors import InputError
from treeplay.metrics.run import load_run
from treeplay.reports.inferencex import files
from treeplay.reports.inferencex.export import ENDINGS, Asked, Export
from treeplay.store.folder import MANIFEST, RunFolder, is_being_written

_RUN = "treeplay"
_ATTEMPTS = ".attempts"  # too deep for InferenceX, which also looks one level down


class ArtifactFolder:
    def __init__(self, path: Path, asked: Asked, note: Callable[[str], None]) -> None:
        self.run = path / _RUN
        self._path, self._asked, self._note = path, asked, note

    def prepare(self) -> None:
        """An earlier run's files move away: they must not be lost, nor taken for this run's."""
        if is_being_written(self.run):
            raise InputError(
                f"a run is still writing to {self._path}; wait, or choose another --artifact-dir"
            )
        try:
            self._set_aside()
            # A run exports itself only where this is missing, and `finish` does that instead.
            (self.run / files.EXPORT).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"cannot write to {self._path}: {error.strerror}; change --artifact-dir"
            ) from None

    def finish(self) -> bool:
        """Write the files of whatever has run. Gives whether its numbers may be used."""
        if not (self.run / MANIFEST).exists() or is_being_written(self.run):
            return False
        export = Export(RunFolder(self.run), load_run(self.run).result, self._asked)
        try:
            scraped = files.write_artifacts(export, self._path, self._note)
        except InputError as error:
            self._note(f"treeplay: {error}; make room, then run: treeplay export {self.run}")
            return False
        try:
            files.write_aggregate(export, scraped, self.run / files.EXPORT)
        except InputError as error:  # InferenceX makes its own
            self._note(f"treeplay: aggregate.json is not written: {error}")
        self._note(f"files for InferenceX: {self._path}")
        files.note_reasons(export, self._note)
        return not export.problems

    def _set_aside(self) -> None:
        paths = [self._path / self._asked.file_name(name) for name in ENDINGS]
        earlier = list(filter(os.path.lexists, paths))
        earlier += [self.run] if (self.run / MANIFEST).exists() else []
        if not earlier:
            return
        places = (self._path / _ATTEMPTS / str(number) for number in itertools.count(1))
        aside = next(place for place in places if not place.exists())
        aside.mkdir(parents=True)
        for path in earlier:
            path.rename(aside / path.name)
        self._note(f"an earlier run's files are now in {aside}")
