from treeplay.reports.run_tables import ACCEPT_LENGTH_NOTES as PROMPT_TEXTS  # noqa # FORWARD
from treeplay.reports.run_tables import calibration_tables as calibration_tables  # noqa # FORWARD
from treeplay.reports.run_tables import diagnostics_rows as evidence_rows  # noqa # FORWARD
