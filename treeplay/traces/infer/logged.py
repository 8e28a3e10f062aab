from treeplay.traces.infer.logs.request import LogHeader as LogOpening  # noqa # FORWARD
from treeplay.traces.infer.logs.request import LoggedRequest as LoggedRequest  # noqa # FORWARD
from treeplay.traces.infer.logs.request import absent_log as absent_log  # noqa # FORWARD
from treeplay.traces.infer.logs.request import damaged_line as damaged_line  # noqa # FORWARD
