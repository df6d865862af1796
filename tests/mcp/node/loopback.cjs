// Preloaded with `node -r`. These programs name no host, and would listen on every interface.
// Giving listen() a host will not do: it then binds later, and they read their port at once.
const assert = require("node:assert");
const { prototype } = require("node:net").Server;

assert(prototype._listen2, "this version of Node binds its sockets in another way");
prototype._listen2 = new Proxy(prototype._listen2, {
  apply: (bind, server, [, port, , ...rest]) => bind.call(server, "127.0.0.1", port, 4, ...rest),
});
