from treeplay.traces.read.table.columns import find_columns as find_columns  # noqa # FORWARD
from treeplay.traces.read.table.columns import format_names as listed  # noqa # FORWARD
from treeplay.traces.read.table.columns import columns_from_flags as named  # noqa # FORWARD
from treeplay.traces.read.table.columns import normalize_name as squeezed  # noqa # FORWARD
