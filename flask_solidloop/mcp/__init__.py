"""The Model Context Protocol, as a server and a client. Nothing here knows Flask or a database."""
