from treeplay.traces.inspection.survey import Quantities as Quantities  # noqa # FORWARD
from treeplay.traces.inspection.survey import QuantitySpread as QuantitySpread  # noqa # FORWARD
from treeplay.traces.inspection.survey import Survey as Survey  # noqa # FORWARD
from treeplay.traces.inspection.survey import survey as survey  # noqa # FORWARD
