"""Read the request logs of gateways, servers, tracing libraries and `treeplay record`."""
