from treeplay.record.events import RecordedCounts as RecordedCounts  # noqa # FORWARD
