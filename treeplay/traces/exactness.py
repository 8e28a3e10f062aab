"""What is estimated or derived in a corpus, and not known."""

from msgspec import Struct

from treeplay.traces.model import Tree

_SHARING = {
    "counts": "prefix sharing is derived from token counts",
    "hashes": "prefix sharing is placed by the sizes of messages",
}


class Estimated(Struct):
    prompts: int = 0  # the requests whose prompt length is estimated from text
    replies: int = 0
    sharing: list[str] = []  # what it is known from: "ids", "text", "hashes" or "counts"

    def add(self, tree: Tree) -> None:
        self.prompts += sum(request.is_input_estimated for request in tree.requests)
        self.replies += sum(request.is_output_estimated for request in tree.requests)
        if tree.sharing not in self.sharing:
            self.sharing.append(tree.sharing)

    def phrases(self, requests: int) -> list[str]:
        counts = (("prompt", self.prompts), ("reply", self.replies))
        lengths = [
            f"{count:,} of {requests:,} {what} lengths are estimated from text"
            for what, count in counts
            if count
        ]
        return lengths + [_SHARING[source] for source in self.sharing if source in _SHARING]
