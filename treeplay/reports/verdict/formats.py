from treeplay.reports.verdict.render import as_text as as_text  # noqa # FORWARD
from treeplay.reports.verdict.render import blocks_text as blocks_text  # noqa # FORWARD
from treeplay.reports.verdict.render import as_junit as as_junit  # noqa # FORWARD
from treeplay.reports.verdict.render import as_markdown as as_markdown  # noqa # FORWARD
