"""Find out what runs behind the URLs of a run, and how it is configured."""

from treeplay.servers.discovery.server import Server as Server  # noqa # FORWARD
