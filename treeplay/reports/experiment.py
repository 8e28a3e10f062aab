from treeplay.reports.experiment_tables import finish_lead as framed_lead  # noqa # FORWARD
from treeplay.reports.experiment_tables import EXPERIMENT_THRESHOLDS_NOTE as THRESHOLDS  # noqa # FORWARD
from treeplay.reports.experiment_tables import SCREENING_NOTE as SHORT  # noqa # FORWARD
from treeplay.reports.experiment_tables import launch_rows as start_rows  # noqa # FORWARD
from treeplay.reports.experiment_tables import build_rows as build_rows  # noqa # FORWARD
from treeplay.reports.experiment_tables import candidate_rows as candidate_rows  # noqa # FORWARD
from treeplay.reports.experiment_tables import labels_text as labels_text  # noqa # FORWARD
from treeplay.reports.experiment_tables import load_text as load_text  # noqa # FORWARD
