"""This module implements `treeplay kernels`, for runs and for the user's own profiles."""

from pathlib import Path

from msgspec.structs import asdict

from treeplay.errors import InputError
from treeplay.metrics.run import load_runs, run_folders
from treeplay.profiles.compare import compare_tables
from treeplay.profiles.table import read_tables
from treeplay.store.folder import MANIFEST, RESULT
from treeplay.store.kernels import KERNELS, KernelComparison, KernelTable
from treeplay.store.manifest import SCHEMA_VERSION


def compare_kernels(base_path: Path, new_path: Path) -> KernelComparison:
    base, new = _tables_at(base_path), _tables_at(new_path)
    phases = compare_tables(base, new)
    if not phases:
        raise InputError(
            f"{base_path} holds {_phases_text(base)}, but {new_path} holds {_phases_text(new)}; "
            "profile the same load on both sides"
        )
    return KernelComparison(
        **asdict(phases[0]),
        schema_version=SCHEMA_VERSION,
        base=str(base_path),
        new=str(new_path),
        prefill=next((phase for phase in phases[1:] if phase.phase == "prefill"), None),
    )


def _phases_text(tables: list[KernelTable]) -> str:
    marked = {table.phase for table in tables} & {"decode", "prefill"}
    return f"only {' and '.join(sorted(marked))} steps" if marked else "no steps of an LLM server"


def _tables_at(path: Path) -> list[KernelTable]:
    if path.name in (RESULT, MANIFEST, KERNELS):
        path = path.parent
    if not any(run_folders(path)):
        return read_tables(path)
    runs = sorted(load_runs(path), key=lambda run: run.result.window.start_unix)
    if len({(run.config, run.result.settings.conc) for run in runs}) > 1:
        raise InputError(f"{path} holds runs of several points; give one, such as {runs[-1].path}")
    tables = [table for run in runs for table in run.result.kernel_tables]
    if not tables:
        kernels = runs[-1].result.kernels
        why = kernels.reason if kernels else "run it again with --kernels"
        raise InputError(f"{runs[-1].path} has no kernel table; {why}")
    return tables
