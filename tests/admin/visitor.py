"""Asks the admin as a browser would, and reads its pages."""

import re
from html.parser import HTMLParser

from flask.testing import FlaskClient
from werkzeug.routing import AnyConverter, IntegerConverter

STAFF = "staff@example.com"
OWN = {"Sec-Fetch-Site": "same-origin"}
HTMX = {"HX-Request": "true"}


class Visitor(FlaskClient):
    """Each request has its own context and session, and leaves the test's rows fresh."""

    def __init__(self, site):
        super().__init__(site.app, site.app.response_class)
        self.site = site

    def open(self, *args, **options):
        with self.application.app_context():
            response = super().open(*args, buffered=True, **options)
        return self.site.fresh(response)

    def page(self, path, **query):
        response = self.get(_address(path), query_string=query or None)
        assert response.status_code == 200, (path, response.text)
        return Page(response.text)

    def submit(self, path, **form):
        return self.post(_address(path), data=form, headers=OWN | HTMX)

    def act(self, path, **form):
        response = self.submit(path, **form)
        assert response.status_code in (200, 204), response.text
        return response

    def problem(self, path, **form):
        response = self.submit(path, **form)
        assert response.mimetype == "text/plain"
        return response.status_code, response.text


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.elements, self._texts = html, [], []
        self.feed(html)
        self.text = " ".join("".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self._texts.append("" if tag in ("strong", "code", "b") else " ")

    def handle_data(self, data):
        self._texts.append(data)

    def values(self, *names):
        return [own[name] for _, own in self.elements for name in names if name in own]

    def ids(self, kind):
        """Of the rows that it links to, in order."""
        links = (re.fullmatch(rf"/solidloop/{kind}/(\d+)", href) for href in self.values("href"))
        return list(dict.fromkeys(int(link[1]) for link in links if link))

    def link(self, rel):
        return next((own["href"] for _, own in self.elements if own.get("rel") == rel), None)


def routes(app, row_id=1):
    """(method, path) for every rule of the admin."""
    adapter = app.url_map.bind("localhost")
    for rule in app.url_map.iter_rules():
        if rule.endpoint.startswith("solidloop."):
            values = {name: _fitting(kind, row_id) for name, kind in rule._converters.items()}
            for method in sorted(rule.methods):
                yield method, adapter.build(rule.endpoint, values, method=method)


def _fitting(converter, row_id):
    if isinstance(converter, AnyConverter):
        return min(converter.items)
    return row_id if isinstance(converter, IntegerConverter) else "admin.js"


def _address(path):
    return path if path.startswith("/solidloop") else f"/solidloop{path}"
