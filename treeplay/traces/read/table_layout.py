from treeplay.traces.read.table.layout import TableLayout as TableLayout  # noqa # FORWARD
