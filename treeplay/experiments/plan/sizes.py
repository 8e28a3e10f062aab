from treeplay.values import byte_count as byte_count  # noqa # FORWARD
from treeplay.values import gigabytes as gigabytes  # noqa # FORWARD
from treeplay.values import tokens_or_bytes as tokens_or_bytes  # noqa # FORWARD
