from types import SimpleNamespace

import pytest
from flask import abort, redirect
from flask_wtf import CSRFProtect

from flask_solidloop import ConfigurationError
from tests.admin.visitor import HTMX, OWN, STAFF, Page, Visitor, routes


def test_with_no_admin_auth_every_route_refuses(site):
    loop, stranger = site.start(site.agent()), Visitor(site)
    everything = list(routes(site.app, loop.id))
    assert {"stream", "changes", "alerts", "admin.js"} < {p.split("/")[-1] for _, p in everything}
    for method, path in everything:
        for headers in OWN, OWN | HTMX:
            response = stranger.open(path, method=method, headers=headers)
            assert response.status_code == 403, (method, path)
            assert "Hello" not in response.text
    assert "@solidloop.admin_auth" in stranger.get("/solidloop/").text
    assert loop._revision == site.start(site.runtime.agents["Support"])._revision


def test_only_a_debug_app_asked_directly_from_this_machine_is_open(site):
    def status(address="127.0.0.1", **headers):
        asked = {"headers": headers, "environ_base": {"REMOTE_ADDR": address}}
        return Visitor(site).get("/solidloop/loops", **asked).status_code

    assert status() == 403
    site.app.debug = True
    assert status() == status("::1", Host="[::1]:5000") == status(Host="127.0.0.1:80") == 200
    assert status("192.0.2.1") == status("") == 403
    assert status(Host="shop.example") == status(Host="localhost.shop.example") == 403
    assert status(Forwarded="for=192.0.2.1") == status(X_Forwarded_For="192.0.2.1") == 403
    site.solidloop.admin_auth(lambda request: None)
    assert status() == 403


def test_what_admin_auth_may_return(site):
    def answer(value):
        site.solidloop.admin_auth(lambda request: value)
        return Visitor(site).get("/solidloop/loops")

    anonymous = SimpleNamespace(is_authenticated=False)
    for refusal in None, False, "", anonymous, PermissionError(), "<form>Sign in</form>":
        assert answer(refusal).status_code == 403, refusal
    assert answer(("No.", 401)).status_code == 401
    assert answer(redirect("/login")).location == "/login"
    for person, name in (STAFF, STAFF), (True, "admin"):
        assert f'<span class="visitor">{name}<' in answer(person).text

    customer_id = site.add(site.Customer()).id
    site.solidloop.admin_auth(lambda request: site.db.session.get(site.Customer, customer_id))
    assert f"customer {customer_id}" in Visitor(site).page("/loops").text


def test_admin_auth_that_raises_or_is_async_lets_nobody_in(site):
    async def nobody(request):
        return None

    for auth, status in (nobody, 403), (lambda request: abort(401), 401), (lambda _: 1 / 0, 500):
        site.solidloop.admin_auth(auth)
        site.app.testing = False
        assert Visitor(site).get("/solidloop/").status_code == status
    with pytest.raises(ConfigurationError, match=r"function of \(request\)"):
        site.solidloop.admin_auth(lambda: STAFF)


def test_a_part_of_a_page_sends_the_whole_page_to_the_login(site):
    site.solidloop.admin_auth(lambda request: redirect("/login"))
    response = Visitor(site).get("/solidloop/alerts", headers=HTMX)
    assert (response.status_code, response.headers["HX-Refresh"]) == (403, "true")


@pytest.mark.parametrize("has_flask_wtf", [False, True])
def test_a_post_must_come_from_the_admins_own_pages(site, admin, has_flask_wtf):
    site.app.post("/own")(lambda: "")
    if has_flask_wtf:
        CSRFProtect(site.app)
    loop = site.start(site.agent())
    foreign = [
        {},
        HTMX,
        {"Origin": "null"},
        {"Origin": "http://elsewhere.example"},
        {"Origin": "http://localhost:8000"},
        {"Sec-Fetch-Site": "cross-site", "Origin": "http://localhost"},
        {"Sec-Fetch-Site": "same-site"},
    ]
    for path in (path for method, path in routes(site.app, loop.id) if method == "POST"):
        assert {admin.post(path, headers=headers).status_code for headers in foreign} == {403}
    assert (loop.status, loop.frozen) == ("queued", False)
    proxied = admin.post(f"/solidloop/loops/{loop.id}/pause", headers=HTMX | foreign[3])
    assert (proxied.mimetype, "Host header" in proxied.text) == ("text/plain", True)

    assert admin.post(f"/solidloop/loops/{loop.id}/pause", headers=OWN).status_code == 303
    assert loop.status == "paused"
    admin.post(f"/solidloop/loops/{loop.id}/stop", headers={"Origin": "http://localhost"})
    assert loop.status == "stopped"
    assert admin.post("/own", headers=OWN).status_code == (400 if has_flask_wtf else 200)


def test_every_response_has_the_policy_and_the_hosts_pages_do_not(site, admin):
    site.app.get("/own")(lambda: "")
    loop = site.start(site.agent())
    for method, path in routes(site.app, loop.id):
        policy = admin.open(path, method=method).headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none'; script-src 'self'; style-src 'self';")
        assert "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
    assert "Content-Security-Policy" not in admin.get("/own").headers


def test_it_works_under_a_prefix_of_its_own_and_one_of_the_server(make_site):
    site = make_site(admin_prefix="/ops/agents/")
    site.solidloop.admin_auth(lambda request: STAFF)
    loop, admin, mounted = site.start(site.agent()), Visitor(site), "http://localhost/shop"
    for path in "", "loops", "loops/new", f"loops/{loop.id}", "messages", "approvals", "charts":
        page = Page(admin.get(f"/ops/agents/{path}", base_url=mounted).text)
        named = page.values(
            "href", "src", "action", "hx-get", "hx-post", "data-url", "data-changes"
        )
        assert {url[:17] for url in named} - {"#main"} == {"/shop/ops/agents/"}
    paused = admin.post(f"/ops/agents/loops/{loop.id}/pause", base_url=mounted, headers=OWN)
    assert paused.location == f"/shop/ops/agents/loops/{loop.id}"


def test_it_can_be_turned_off(make_site):
    assert list(routes(make_site(admin_prefix=None).app)) == []
