"""AgentX's public corpora: the harness's name for each, and its repository on the hub."""

_REPOSITORY, _LOADER = "semianalysisai/cc-traces-weka-", "semianalysis_cc_traces_weka_"
_NEWEST = "062126"
_DATED = (
    *(f"with_subagents_{date}" for date in ("060226", "060526", "060826")),
    *("061326", "061526", _NEWEST),
)
# Those that AgentX's scenario allows. A name without a date follows the newest corpus.
SCENARIO_DATASETS = {
    _LOADER + name + cap: _REPOSITORY + (corpus + cap).replace("_", "-")
    for name, corpus in {**{name: name for name in _DATED}, "with_subagents": _NEWEST}.items()
    for cap in ("", "_256k")
}
DATASETS = SCENARIO_DATASETS | dict.fromkeys(
    (_LOADER.rstrip("_"), _LOADER + "no_subagents"), _REPOSITORY + "no-subagents-051826"
)
NEWEST_REPOSITORY = _REPOSITORY + _NEWEST


def loader_of(repository: str) -> str | None:
    """None if it is not one of AgentX's."""
    if not repository.startswith(_REPOSITORY) or repository.count("/") > 1:
        return None
    return _LOADER + repository.removeprefix(_REPOSITORY).replace("-", "_")
