from treeplay.reports.slo_misses import SLO_METHOD_NOTE as HOW_JUDGED  # noqa # FORWARD
from treeplay.reports.slo_misses import miss_text as miss_text  # noqa # FORWARD
from treeplay.reports.slo_misses import sweep_miss_lines as misses_in  # noqa # FORWARD
