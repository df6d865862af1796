"""A Flask app that serves toolsets, and callers that speak to it in plain JSON."""

import threading
from contextlib import ExitStack, contextmanager

import sqlalchemy as sa
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from werkzeug.serving import WSGIRequestHandler, make_server

from flask_solidloop import bearer_token
from flask_solidloop.mcp import headers, protocol

SECRET = "correct-horse-battery"
ENVELOPE = {protocol.VERSION_KEY: protocol.MODERN_VERSION, protocol.CAPABILITIES_KEY: {}}


class Host(ExitStack):
    def __init__(self, database_url):
        super().__init__()
        self.app = Flask(__name__)
        self.app.config.update(SQLALCHEMY_DATABASE_URI=database_url, TESTING=True)
        self.db = db = SQLAlchemy(self.app)

        class Note(db.Model):
            id = db.Column(db.Integer, primary_key=True)
            text = db.Column(db.Text, unique=True)

        self.Note = Note
        with self.app.app_context():
            db.create_all()
            self.engine = db.engine
        self.callback(self.engine.dispose)

    def mount(self, toolset, path="/mcp", auth=None, **options):
        blueprint = toolset.blueprint(auth=auth or bearer_token(SECRET), **options)
        self.app.register_blueprint(blueprint, url_prefix=path)
        return self.caller(path)

    def caller(self, path="/mcp", token=SECRET):
        return Caller(self.app.test_client(), path, token)

    def listen(self):
        return self.enter_context(listening(self.app))

    def all(self, model):
        """The rows, which stay readable until the test ends."""
        session = self.enter_context(sa.orm.Session(self.engine))
        return session.scalars(sa.select(model).order_by(model.id)).all()

    def notes(self):
        with self.engine.connect() as connection:
            return sorted(connection.scalars(sa.select(self.Note.text)))


class Caller:
    def __init__(self, client, path, token):
        self.client, self.path = client, path
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    def post(self, message=None, headers=None, **options):
        body = options or {"json": message}
        return self.client.post(self.path, headers=self.headers | (headers or {}), **body)

    def initialize(self, version="2025-11-25", **params):
        params = {"protocolVersion": version, "clientInfo": {"name": "test"}, **params}
        response = self.post(protocol.request("initialize", params))
        if session_id := response.headers.get(headers.SESSION):
            self.headers[headers.SESSION] = session_id
        return response

    def legacy(self, method, **params):
        return self.post(protocol.request(method, params))

    def modern(self, method, changed_headers=None, **params):
        message = protocol.request(method, params | {"_meta": ENVELOPE | params.get("_meta", {})})
        sent = {headers.VERSION: protocol.MODERN_VERSION, **headers.mirrored(message, None)}
        sent |= changed_headers or {}
        return self.post(message, {name: value for name, value in sent.items() if value})

    def call(self, name, **arguments):
        return self.modern("tools/call", name=name, arguments=arguments).json["result"]


class Quiet(WSGIRequestHandler):
    def log(self, *args):
        pass


@contextmanager
def listening(app):
    """Serves a WSGI app on loopback, and yields its address."""
    server = make_server("127.0.0.1", 0, app, threaded=True, request_handler=Quiet)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        thread.join()
