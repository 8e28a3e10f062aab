from treeplay.reports.plan_tables import SPEED_METRICS as SPEED_FIGURES  # noqa # FORWARD
from treeplay.reports.plan_tables import simulation_error_rows as check_rows  # noqa # FORWARD
from treeplay.reports.plan_tables import is_too_small as is_too_small  # noqa # FORWARD
from treeplay.reports.plan_tables import flags_from_run as taken_flags  # noqa # FORWARD
