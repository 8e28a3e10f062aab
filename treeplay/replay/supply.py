from treeplay.replay.sampling.sampler import TraceSampler as Supply  # noqa # FORWARD
from treeplay.replay.sampling.sampler import open_corpus as open_corpus  # FORWARD
from treeplay.replay.sampling.sampler import read_options as read_options  # FORWARD
