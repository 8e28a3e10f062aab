from treeplay.reports.verdict.document import Block as Block  # noqa # FORWARD
from treeplay.reports.verdict.document import point_blocks as point_blocks  # noqa # FORWARD
