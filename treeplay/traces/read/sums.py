from treeplay.traces.read.table.layout import TotalsDetector as RowsOfSums  # noqa # FORWARD
