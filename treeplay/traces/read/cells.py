from treeplay.traces.read.table.cells import NULL_WORDS as NO_VALUE  # noqa # FORWARD
from treeplay.traces.read.table.cells import SECONDS_PER_UNIT as SECONDS  # noqa # FORWARD
from treeplay.traces.read.table.cells import MIN_UNIX_TIME_S as UNIX_TIMES_FROM  # noqa # FORWARD
