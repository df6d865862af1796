"""The command that the suite starts for each scenario, all at once. `client.py` does the work."""

import json
import os
import sys
from http.client import HTTPConnection

scenario = {
    "name": os.environ["MCP_CONFORMANCE_SCENARIO"],
    "url": sys.argv[2],
    "given": json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}")),
}
connection = HTTPConnection(sys.argv[1].removeprefix("http://"))
connection.request("POST", "/", json.dumps(scenario), {"Content-Type": "application/json"})
sys.exit(connection.getresponse().read().decode() or None)
