from treeplay.servers.scraping.counters import COUNTERS as COUNTERS  # noqa # FORWARD
from treeplay.servers.scraping.counters import Sample as Sample  # noqa # FORWARD
from treeplay.servers.scraping.counters import read_sample as read_sample  # noqa # FORWARD
