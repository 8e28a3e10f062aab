"""Write the harness's artifact folder, with treeplay's run folder inside it."""

import os
from collections.abc import Callable
from pathlib import Path

from treeplay.errors import InputError
from treeplay.experiments.execution.folders import set_aside
from treeplay.metrics.run import load_run
from treeplay.reports.inferencex import files
from treeplay.reports.inferencex.export import FILE_SUFFIXES, Export, ExportOptions
from treeplay.store.folder import MANIFEST, RunFolder, is_being_written

_RUN_FOLDER = "treeplay"


class ArtifactFolder:
    def __init__(self, path: Path, options: ExportOptions, note: Callable[[str], None]) -> None:
        self.run = path / _RUN_FOLDER
        self._path = path
        self._options = options
        self._note = note

    def prepare(self) -> None:
        """Move an earlier run's files aside, so that InferenceX cannot aggregate them as new.

        They go two levels down, because InferenceX also looks one level down. This happens even if
        the new run then never begins.
        """
        if is_being_written(self.run):
            raise InputError(
                f"a run is still writing to {self._path}; wait, or choose another --artifact-dir"
            )
        try:
            self._set_aside()
            # A run exports itself only if this folder is missing. Here `finish` does the export.
            (self.run / files.EXPORT_FOLDER).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"cannot write to {self._path}: {error.strerror}; change --artifact-dir"
            ) from None

    def finish(self) -> bool:
        """Write the files of whatever has run, and return whether its numbers may be used."""
        if not (self.run / MANIFEST).exists() or is_being_written(self.run):
            return False
        export = Export(RunFolder(self.run), load_run(self.run).result, self._options)
        try:
            scraped = files.write_artifacts(export, self._path, self._note)
        except InputError as error:
            self._note(f"treeplay: {error}; make room, then run: treeplay export {self.run}")
            return False
        try:
            files.write_aggregate(export, scraped, self.run / files.EXPORT_FOLDER)
        except InputError as error:  # This is not fatal, as InferenceX makes its own aggregate.
            self._note(f"treeplay: aggregate.json is not written: {error}")
        self._note(f"files for InferenceX: {self._path}")
        files.note_reasons(export, self._note)
        return not export.problems

    def _set_aside(self) -> None:
        paths = [self._path / self._options.file_name(name) for name in FILE_SUFFIXES]
        earlier = list(filter(os.path.lexists, paths))
        if (self.run / MANIFEST).exists():
            earlier.append(self.run)
        if not earlier:
            return
        aside = set_aside(earlier, self._path)
        self._note(f"an earlier run's files are now in {aside}")
