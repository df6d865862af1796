"""What the host's middleware works with: a `Stack` of layers, a `Turn` and a `ToolRun`."""
