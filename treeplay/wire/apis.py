"""The wire APIs, by the value of `--api`."""

from treeplay.wire.api import Api
from treeplay.wire.chat import CHAT
from treeplay.wire.completions import COMPLETIONS

APIS: dict[str, Api] = {"chat": CHAT, "completions": COMPLETIONS}
