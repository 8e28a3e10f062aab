from treeplay.servers.redaction.secrets import REDACTED as HIDDEN  # noqa # FORWARD
from treeplay.servers.redaction.secrets import Secrets as Secrets  # noqa # FORWARD
