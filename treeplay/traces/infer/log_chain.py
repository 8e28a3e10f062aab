from treeplay.traces.infer.logs.agent_chain import AgentChain as AgentChain  # noqa # FORWARD
from treeplay.traces.infer.logs.agent_chain import join_children as join_children  # noqa # FORWARD
from treeplay.traces.infer.logs.agent_chain import output_with_reasoning as whole_output  # noqa # FORWARD
