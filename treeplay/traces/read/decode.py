from treeplay.traces.read.json_rows import decode_rows as decode_rows  # noqa # FORWARD
