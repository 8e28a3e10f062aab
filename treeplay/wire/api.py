from treeplay.wire.apis import Api as Api  # FORWARD
