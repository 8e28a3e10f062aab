from treeplay.traces.inspection.break_costs import CAUSE_DESCRIPTIONS as CAUSES  # noqa # FORWARD
