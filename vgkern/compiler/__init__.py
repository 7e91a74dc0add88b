"""The torch.compile backend: passes that rewrite Dynamo's graph before Inductor compiles it."""
