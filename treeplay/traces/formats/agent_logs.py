from treeplay.traces.formats.agents.folder import AgentLogs as AgentLogs  # FORWARD
from treeplay.traces.formats.agents.folder import holds_agent_logs as holds_agent_logs  # FORWARD
