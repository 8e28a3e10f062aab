"""Read a run's server metrics from its saved pages, or else from its samples."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from treeplay.reports.inferencex.requests import Json
from treeplay.reports.inferencex.series.from_pages import page_series
from treeplay.reports.inferencex.series.from_samples import sample_series
from treeplay.reports.inferencex.series.saved_pages import SourcePages, by_source
from treeplay.store.folder import RunFolder
from treeplay.store.pages import read_pages
from treeplay.store.record import NS_PER_S
from treeplay.store.result import Result


@dataclass
class ScrapedMetrics:
    metrics: Json = field(default_factory=dict)
    has_pages: bool = False
    endpoints: Json = field(default_factory=dict)  # when each URL was scraped
    warnings: list[str] = field(default_factory=list)


@contextlib.contextmanager
def open_scraped(
    folder: RunFolder, result: Result, slice_s: float | None, scratch_folder: Path
) -> Iterator[ScrapedMetrics]:
    """Yield the run's metrics. Their time slices can be computed only inside the `with` block."""
    origin_ns = round(folder.manifest.origin_unix * NS_PER_S)
    is_exact = result.server_metrics.exact
    with tempfile.TemporaryFile(dir=scratch_folder) as scratch:
        sources = by_source(read_pages(folder.path), scratch)
        is_cut_off = not any("end" in source.marks for source in sources)
        if not sources or (is_cut_off and is_exact):
            # Without every source at both ends of the window, a sum would be too low.
            metrics = sample_series(folder.samples() if is_exact else (), origin_ns)
            why = "the server's pages were not saved to the end, so only the main series are here"
            yield ScrapedMetrics(metrics, warnings=[why] if sources else [])
            return
        yield ScrapedMetrics(
            page_series(sources, origin_ns, slice_s),
            has_pages=True,
            endpoints={source.url: _endpoint_info(source, origin_ns) for source in sources},
            warnings=list(_coverage_warnings(sources, result, folder.state.window.start_ns or 0)),
        )


def _endpoint_info(source: SourcePages, origin_ns: int) -> Json:
    first_ns = origin_ns + source.times_ns[0]
    last_ns = origin_ns + source.times_ns[-1]
    return {
        "total_fetches": len(source.times_ns),
        "unique_updates": len(source.times_ns),
        "first_fetch_ns": first_ns,
        "last_fetch_ns": last_ns,
        "first_update_ns": first_ns,
        "last_update_ns": last_ns,
        "duration_seconds": (last_ns - first_ns) / NS_PER_S,
    }


def _coverage_warnings(sources: list[SourcePages], result: Result, start_ns: int) -> Iterator[str]:
    """Yield a warning for each source that was not scraped at both ends of the window."""
    for source in sources:
        if not source.marks >= {"start", "end"}:
            first_s = max(source.times_ns[0] - start_ns, 0) / NS_PER_S
            last_s = max(source.times_ns[-1] - start_ns, 0) / NS_PER_S
            yield (
                f"{source.url} was read only from {first_s:.0f} s to {last_s:.0f} s, "
                "so its totals may be too low"
            )
    for name in result.server_metrics.unread_sources:
        if not any(source.url in (name, f"{name}/metrics") for source in sources):
            yield f"{name} could not be read, so the server's totals may be too low"
