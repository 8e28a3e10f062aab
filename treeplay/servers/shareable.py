from treeplay.servers.redaction.text import redact_text as shareable  # noqa # FORWARD
from treeplay.servers.redaction.text import redact_flags as shareable_flags  # noqa # FORWARD
