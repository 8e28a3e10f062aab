from treeplay.traces.formats.agents.folder import AgentLogs as AgentLogs  # noqa # FORWARD
from treeplay.traces.formats.agents.folder import holds_agent_logs as holds_agent_logs  # noqa # FORWARD
