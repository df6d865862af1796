"""The app that gunicorn and the workers of the OAuth tests run."""

from flask import Flask, redirect, session
from flask_sqlalchemy import SQLAlchemy

from flask_solidloop import Agent, HttpServer, Loop, OAuth, Provider, SolidLoop

app = Flask(__name__)
app.config.from_prefixed_env()
db = SQLAlchemy(app)
solidloop = SolidLoop(app)
app.register_blueprint(
    solidloop.oauth_blueprint(principal=lambda: session.get("user")), url_prefix="/connect"
)


@solidloop.agent
class Support(Agent):
    provider = Provider("test", base_url=app.config["MODEL"])
    mcps = [HttpServer("tracker", app.config["TRACKER"], oauth=OAuth())]
    mcp_principal = "visitor 1"


@app.get("/loops/<int:loop_id>")
def connect(loop_id):
    session["user"] = "visitor 1"
    return redirect(db.session.get(Loop, loop_id).authorization_url)
