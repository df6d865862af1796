"""OAuth as MCP uses it. `client` and `verifier` need the extra, and are imported on use."""
