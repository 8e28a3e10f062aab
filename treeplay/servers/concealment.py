from treeplay.servers.redaction.variables import is_known_to_differ as is_known_to_differ  # noqa # FORWARD
from treeplay.servers.redaction.variables import may_show as may_show  # noqa # FORWARD
from treeplay.servers.redaction.variables import without_base64_lines as real_variables  # noqa # FORWARD
from treeplay.servers.redaction.variables import redact_stored_env as stored_concealed  # noqa # FORWARD
