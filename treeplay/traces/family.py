from treeplay.traces.topology import Topology as Family  # noqa # FORWARD
