from treeplay.traces.read.encoding import REPLACEMENT_CHARACTER as UNDECODED  # noqa # FORWARD
