"""Map the harness's name for each of AgentX's public datasets to its Hugging Face repository."""

_REPOSITORY_PREFIX = "semianalysisai/cc-traces-weka-"
_LOADER_PREFIX = "semianalysis_cc_traces_weka_"
_NEWEST = "062126"
_DATED = (
    *("with_subagents_060226", "with_subagents_060526", "with_subagents_060826"),
    *("061326", "061526", _NEWEST),
)
# As in the harness, the name without a date means the newest dataset. InferenceX's benchmark_lib.sh
# downloads 061526 for that name, so a node needs access to the hub or its own copy of the newest.
_DATASET_BY_NAME = {name: name for name in _DATED} | {"with_subagents": _NEWEST}
# AgentX's scenario allows only these datasets.
SCENARIO_DATASETS = {
    _LOADER_PREFIX + name + cap: _REPOSITORY_PREFIX + (dataset + cap).replace("_", "-")
    for name, dataset in _DATASET_BY_NAME.items()
    for cap in ("", "_256k")
}
_NO_SUBAGENTS_REPOSITORY = _REPOSITORY_PREFIX + "no-subagents-051826"
DATASETS = SCENARIO_DATASETS | {
    _LOADER_PREFIX.rstrip("_"): _NO_SUBAGENTS_REPOSITORY,
    _LOADER_PREFIX + "no_subagents": _NO_SUBAGENTS_REPOSITORY,
}
NEWEST_REPOSITORY = _REPOSITORY_PREFIX + _NEWEST


def loader_of(repository: str) -> str | None:
    """Return the harness's name for a repository, or None if it is not one of AgentX's."""
    if not repository.startswith(_REPOSITORY_PREFIX) or repository.count("/") > 1:
        return None
    return _LOADER_PREFIX + repository.removeprefix(_REPOSITORY_PREFIX).replace("-", "_")
