"""The app of a real worker. A loop's state names its provider."""

from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from flask_solidloop import Agent, Provider, SolidLoop, Toolset

weather = Toolset("weather")


@weather.tool
def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 17 degrees and raining in {city}."


class Forecaster(Agent):
    mcps = [weather]
    max_steps = 3

    @property
    def provider(self):
        return Provider(**self.loop.state)


def create_app():
    app = Flask(__name__)
    app.config.from_prefixed_env()
    SQLAlchemy(app)
    SolidLoop(app).agent(Forecaster)
    return app
