"""Flask-SolidLoop through its public API and a real worker, with every setting at its default."""

import subprocess
import sys
from functools import partial

from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from work import CONCURRENCY, DATABASE_URL, MODEL_URL, PROMPTS, WARM_UP, lookup, measured

from flask_solidloop import Agent, Loop, Provider, SolidLoop, Toolset

app = Flask(__name__)
app.config["SQLALCHEMY_DATABASE_URI"] = DATABASE_URL.replace("://", "+psycopg://", 1)
db = SQLAlchemy(app)
solidloop = SolidLoop(app)
tools = Toolset("bench")
tools.tool(lookup)


@solidloop.agent
class Bench(Agent):
    provider = Provider("scripted", base_url=MODEL_URL)
    mcps = [tools]
    max_steps = None


def converse(prompts: list[str]) -> None:
    ids = []
    for prompt in prompts:
        ids.append(Bench.start(prompt).id)
        db.session.commit()
    for loop in map(partial(db.session.get_one, Loop), ids):
        assert loop.wait().status == "completed", loop.error


if __name__ == "__main__":
    flask = [sys.executable, "-m", "flask", "--app", __file__, "solidloop"]
    subprocess.run([*flask, "upgrade"], check=True, stdout=subprocess.DEVNULL)
    worker = subprocess.Popen(
        [*flask, "worker", f"--threads={CONCURRENCY}"], stderr=subprocess.DEVNULL
    )
    with app.app_context():
        converse([WARM_UP])
        with measured():
            converse(PROMPTS)
    worker.terminate()
    worker.wait()
