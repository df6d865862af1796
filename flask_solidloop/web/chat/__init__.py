"""`Agent.blueprint`: a customer's chats, in the AI SDK's UI message protocol."""
