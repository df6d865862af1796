"""What the host mounts or returns from its own views: the MCP endpoint, and live updates."""
