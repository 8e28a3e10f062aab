"""This module reports how far the figures of a trace set can be trusted.

`Estimates` counts what was estimated or derived because the trace did not record it. `LoggedHit`
checks the derived prefix sharing against the cache reads that a log recorded.
"""

from msgspec import Struct

from treeplay.traces.model import Tree

_SHARING_DESCRIPTIONS = {
    "counts": "prefix sharing is derived from token counts",
    "hashes": "prefix sharing is estimated from the sizes of hashed messages",
}

# These tolerances are fractions of the prompt tokens. A small excess is normal, because sessions
# outside the log leave a shared system prompt in the cache. A larger shortfall is normal, because a
# provider's cache expires during pauses.
_MAX_EXCESS = 0.10
_MAX_SHORTFALL = 0.25


class Estimates(Struct):
    """This counts the lengths that were estimated, and lists the sources of prefix sharing."""

    prompts: int = 0  # requests whose prompt length is estimated from text
    replies: int = 0  # requests whose reply length is estimated from text
    sharing: list[str] = []  # each distinct `Tree.sharing`: "ids", "text", "hashes" or "counts"

    def add(self, tree: Tree) -> None:
        self.prompts += sum(request.is_input_estimated for request in tree.requests)
        self.replies += sum(request.is_output_estimated for request in tree.requests)
        if tree.sharing not in self.sharing:
            self.sharing.append(tree.sharing)

    def phrases(self, requests: int) -> list[str]:
        """Return a clause for each kind of estimate, given the total number of requests."""
        counts = (("prompt", self.prompts), ("reply", self.replies))
        lengths = [
            f"{count:,} of {requests:,} {what} lengths are estimated from text"
            for what, count in counts
            if count
        ]
        return lengths + [
            _SHARING_DESCRIPTIONS[source]
            for source in self.sharing
            if source in _SHARING_DESCRIPTIONS
        ]


class LoggedHit(Struct):
    """This compares a log's cache reads with the ideal hit, over the requests that logged them."""

    rate: float = 0.0  # the logged prefix hit rate
    ideal_rate: float = 0.0  # the hit rate that the derived sharing gives an unlimited cache
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    ideal_tokens: int = 0
    excess_tokens: int = 0  # cache reads above the ideal, in whole blocks
    shortfall_tokens: int = 0  # the ideal minus the cache reads, where sharing comes from counts

    def add(self, tree: Tree) -> None:
        for request in tree.requests:
            if (cached := request.cached_tokens) is None:
                continue
            ideal = request.recorded_hit_blocks * tree.block_size
            if self.requests:  # Nothing in the log can explain its first request's cache read.
                self.excess_tokens += cached - cached % tree.block_size - ideal
            # Text or hashes prove the sharing, so a low cache read contradicts only sharing from
            # counts.
            if tree.sharing == "counts":
                self.shortfall_tokens += ideal - cached
            self.requests += 1
            self.prompt_tokens += request.input_tokens
            self.cached_tokens += cached
            self.ideal_tokens += ideal
            self.rate = self.cached_tokens / self.prompt_tokens
            self.ideal_rate = self.ideal_tokens / self.prompt_tokens

    def contradiction(self) -> str | None:
        """Return a warning if the logged cache reads are too far from the ideal, or else None."""
        if self.excess_tokens > _MAX_EXCESS * self.prompt_tokens:
            consequence = (
                "so a replay will have a lower prefix hit rate than the logged server had; the log "
                "may lack session ids or earlier requests, or hold text that the model never saw"
            )
        elif self.shortfall_tokens > _MAX_SHORTFALL * self.prompt_tokens:
            consequence = (
                "so a replay may have a higher prefix hit rate than the logged server had; that "
                "server's cache was off or had expired, or the requests of a session do not "
                "continue one another"
            )
        else:
            return None
        return (
            f"the log's cache reads are {self.rate:.0%} of its prompt tokens, but the prefix "
            f"sharing derived from it gives {self.ideal_rate:.0%}, {consequence}"
        )
