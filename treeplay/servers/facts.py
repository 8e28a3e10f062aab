from treeplay.servers.discovery.facts import combine_facts as combine  # noqa # FORWARD
