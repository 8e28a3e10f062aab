from treeplay.traces.infer.logs.linking import order_tied_requests as settle_ties  # noqa # FORWARD
