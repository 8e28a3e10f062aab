from treeplay.traces.infer.logs.reader import RequestLogReader as LogReader  # noqa # FORWARD
from treeplay.traces.infer.logs.reader import lacks_most_text as lacks_most_text  # noqa # FORWARD
