from treeplay.experiments.options import placeholder_warnings as likely_slips  # noqa # FORWARD
