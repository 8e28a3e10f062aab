from treeplay.wire.apis import CHAT as CHAT  # FORWARD
