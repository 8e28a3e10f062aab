from treeplay.verdict.history.nights import save_acceptances as save_acceptances  # noqa # FORWARD
