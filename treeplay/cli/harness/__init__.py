"""Let `treeplay profile` stand in for the AgentX harness, InferenceX's load generator.

The rule is that the load is never silently different. A flag or variable that would change the
load in a way that treeplay does not support is refused by name, with exit code 2. One that changes
no load is accepted. The defaults are the harness's, for each scenario and for none.

These differences from the harness remain, and a short window magnifies them:

- The last warm-up request of a lane goes to whichever of its agents is answered first, in both
  tools. So one request may fall on the other side of the start of the window.
- The harness's text drifts in length when it is tokenized again, and its cache marker is extra.
  treeplay's prompts have the recorded length, marker included, and more bytes per token.
- The harness takes longer between an agent's requests, which adds up in a closed loop.
- The harness's routing keys are random and treeplay's follow the seed, so agents land on other
  DP ranks.
- --request-timeout-seconds limits how long a request is silent, not how long it takes.
- Token counts are always the server's, and --random-seed is 42 if it is not given.
"""
