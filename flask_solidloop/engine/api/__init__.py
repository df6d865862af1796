"""What the host's code calls: the methods of agents, loops and tool calls, and `erase`."""
