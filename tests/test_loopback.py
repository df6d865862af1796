import pytest

from flask_solidloop.web.loopback import is_loopback_address, is_loopback_host


@pytest.mark.parametrize("host", ["localhost", "localhost:5000", "127.0.0.2:80", "[::1]:5000"])
def test_a_host_on_this_machine_is_loopback(host):
    assert is_loopback_host(host)


@pytest.mark.parametrize(
    "host",
    [
        *["", "localhost.shop.test", "127.0.0.1.shop.test", "127.0.0.999", "::1", "[::1"],
        *["shop.test@localhost", "localhost/shop", "localhost:http", "local\thost", "[::1]x"],
    ],
)
def test_a_host_that_only_resembles_it_is_not(host):
    assert not is_loopback_host(host)


def test_an_ipv4_client_of_an_ipv6_server_is_judged_by_its_ipv4_address():
    assert is_loopback_address("::ffff:127.0.0.1")
    assert not is_loopback_address("::ffff:192.0.2.1")
