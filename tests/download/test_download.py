import gzip
import socket
import ssl
import threading
import time
import tracemalloc
from dataclasses import replace
from email.utils import formatdate
from operator import length_hint

import pytest
import trustme

from tests.servers import answer, in_turn, redirect, serve, stream
from vltk.download import client, many
from vltk.download.addresses import is_public
from vltk.download.headers import opt_out, retry_after_seconds
from vltk.download.many import download_all
from vltk.download.policy import Body, Crew, Failed, Policy
from vltk.errors import VltkError

QUICK = Policy(allow_private=True, backoff=0.01)


@pytest.fixture
def get(tmp_path):
    """Each URL's bytes, or else its failure class."""

    def run(*urls, **policy):
        results = dict(download_all(urls, replace(QUICK, **policy), Crew(tmp_path / "turns")))
        return [
            result.failure if isinstance(result, Failed) else result.data
            for _, result in sorted(results.items())
        ]

    return run


@pytest.fixture
def server():
    with serve({"/a": b"A", "/b": b"B"}) as server:
        yield server


@pytest.fixture
def names(monkeypatch):
    """Stands in for DNS: `*.test` is this machine, but for `gone.test`. Lists the names looked up."""
    asked, real = [], socket.getaddrinfo

    def getaddrinfo(host, *arguments, **options):
        asked.append(host)
        if host == "gone.test":
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        if host == "silent.test":
            time.sleep(20)
        if host == "flaky.test" and asked.count(host) == 1:
            raise socket.gaierror(socket.EAI_AGAIN, "try again")
        return real("127.0.0.1" if host.endswith(".test") else host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return asked


@pytest.mark.parametrize(
    ("status", "failure", "requests"),
    [(404, "not_found", 1), (403, "forbidden", 1), (400, "http_error", 1), (500, "server_error", 3)],
)
def test_only_passing_failures_are_tried_again(get, server, status, failure, requests):
    server.routes["/x"] = answer(status)
    assert get(f"{server.url}/x", f"{server.url}/a") == [failure, b"A"]
    assert server.paths.count("/x") == requests


def test_a_body_cut_short_is_tried_again(get, server):
    server.routes["/x"] = in_turn(stream(b"half", count=1, length=8), answer(body=b"complete"))
    assert get(f"{server.url}/x") == [b"complete"]


def test_the_agent_is_honest_and_no_cookie_is_kept(get, server, names):
    server.routes["/x"] = answer(302, headers={"Location": "/a", "Set-Cookie": "who=you"})
    assert get(f"http://site.test:{server.server_port}/x") == [b"A"]
    assert all(h["User-Agent"].startswith("vltk/") and "Cookie" not in h for _, h, _ in server.requests)


def test_urls_are_escaped_once(get, server):
    server.routes["/caf%C3%A9%20%7E%2F.jpg?crop=1,2&sig=a%3Ab"] = b"X"
    assert get(f"{server.url}/café %7E%2F.jpg?crop=1,2&sig=a%3Ab#top") == [b"X"]


def test_what_is_not_an_http_url_costs_its_row(get, server, tmp_path):
    (tmp_path / "mine").write_text("secret")
    server.routes["/x"] = redirect((tmp_path / "mine").as_uri())
    bad = [
        (tmp_path / "mine").as_uri(),
        "n/a",
        "http://",
        "http://[",
        "http://127.0.0.1:99999/",
        "http://a..test/",
        server.url.replace("//", "//me:€@"),
    ]
    assert get(*bad, f"{server.url}/x", f"{server.url}/a") == ["bad_url"] * 8 + [b"A"]


def test_redirects_are_followed_but_not_for_ever(get, server):
    server.routes |= {f"/hop/{n}": redirect(str(n - 1), (301, 303, 307, 308)[n % 4]) for n in range(1, 26)}
    server.routes |= {"/hop/0": b"end", "/loop": redirect("/loop")}
    assert get(*(server.url + path for path in ("/hop/4", "/hop/25", "/loop"))) == [
        b"end",
        "redirect",
        "redirect",
    ]
    assert get(f"{server.url}/hop/25", max_redirects=25) == [b"end"]


def test_one_deadline_covers_the_body_and_the_redirects(get, server):
    server.routes["/drip"] = stream(b"x", count=100, pause=0.05)
    server.routes |= {f"/{n}": answer(302, headers={"Location": str(n - 1)}, delay=0.2) for n in range(1, 5)}
    server.routes["/0"] = b"end"
    assert get(f"{server.url}/drip", f"{server.url}/4", timeout=0.5) == ["timeout", "timeout"]


def test_waiting_for_a_turn_is_not_held_against_a_row(get, server):
    server.routes["/x"] = answer(body=b"X", delay=0.1)
    assert get(*[f"{server.url}/x"] * 12, per_host=1, timeout=1) == [b"X"] * 12
    assert server.most_at_once == 1


def test_a_long_wait_for_a_turn_does_not_use_up_a_rows_tries(get, server):
    server.routes |= {"/x": answer(body=b"X", delay=0.1), "/y": in_turn(answer(500), answer(body=b"Y"))}
    assert get(*[f"{server.url}/x"] * 11, f"{server.url}/y", per_host=1, timeout=0.5)[-1] == b"Y"


@pytest.mark.parametrize("route", [answer(429, delay=0.25), answer(429, headers={"Retry-After": "1"})])
def test_a_rows_tries_stop_when_its_time_is_spent(get, server, route):
    server.routes["/x"] = route
    assert get(f"{server.url}/x", timeout=1, retries=0, patience=2.6) == ["rate_limited"]
    assert 1 <= len(server.paths) <= 3  # of the six that a 429 may have


def test_slow_robots_txt_along_a_chain_of_hosts_counts_against_the_row(get, server, names):
    server.routes["/robots.txt"] = answer(404, delay=0.3)
    server.routes |= {f"/{n}": redirect(f"http://{n}.test:{server.server_port}/{n + 1}") for n in range(10)}
    assert get(f"{server.url}/0", timeout=0.5, patience=2) == ["timeout"]
    assert len(server.paths) <= 4


def test_silence_ends_a_try_that_has_a_long_deadline(get, server):
    server.routes |= {"/x": answer(delay=2), "/slow": stream(b"x", count=10, pause=0.1)}
    assert get(f"{server.url}/x", f"{server.url}/slow", timeout=600, stall=0.6) == ["timeout", b"x" * 10]


def test_a_large_body_can_go_to_a_file_and_not_to_memory(server, tmp_path):
    chunk, spool = bytes(range(256)) * 1000, tmp_path / "spool"
    spool.mkdir()
    server.routes |= {"/large": stream(chunk, count=120), "/endless": stream(chunk, count=10**6)}
    urls = [server.url + path for path in ("/large", "/a", "/endless")]
    policy = replace(QUICK, spool=spool, max_bytes=120 * len(chunk))
    tracemalloc.start()
    try:
        results = dict(download_all(urls, policy, Crew(tmp_path / "turns")))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    with results[0].file as large, results[1].file as small:
        assert large.read() == chunk * 120 and small.read() == b"A"
    assert results[2].failure == "too_large"
    assert peak < policy.max_bytes and not list(spool.iterdir())


def test_a_name_server_that_never_answers_has_a_deadline_too(get, server, names):
    assert get(f"http://silent.test:{server.server_port}/a", f"{server.url}/a", timeout=0.3) == ["dns", b"A"]


def test_a_host_that_only_hangs_is_left_for_a_later_run(get, server):
    server.routes["/x"] = answer(delay=1)
    assert get(*[f"{server.url}/x"] * 500, timeout=0.25) == ["timeout"] * 500
    assert len(server.paths) < 40


def test_the_byte_cap_counts_decoded_bytes(get, server):
    server.routes |= {
        "/declared": bytes(2000),
        "/endless": stream(bytes(500), count=10**6),
        "/bomb": answer(body=gzip.compress(bytes(100_000)), headers={"Content-Encoding": "gzip"}),
        "/gzip": answer(body=gzip.compress(b"small"), headers={"Content-Encoding": "gzip"}),
    }
    urls = [server.url + path for path in ("/declared", "/endless", "/bomb", "/gzip")]
    assert get(*urls, max_bytes=1000) == ["too_large"] * 3 + [b"small"]


def test_robots_txt_is_read_once_and_holds_after_a_redirect(get, server):
    server.routes["/robots.txt"] = b"User-agent: *\nDisallow: /\n\nUser-agent: vltk\nDisallow: /b\n"
    server.routes["/x"] = redirect("/b")
    assert get(*(server.url + path for path in ("/a", "/b", "/x"))) == [b"A", "robots", "robots"]
    assert sorted(path for path, _, _ in server.requests) == ["/a", "/robots.txt", "/x"]


def test_only_the_latest_hosts_rules_are_kept(get, server, monkeypatch):
    monkeypatch.setattr(client, "ROBOTS_KEPT", 1)
    with serve({"/y": redirect(f"{server.url}/a")}) as other:
        server.routes["/x"] = redirect(f"{other.url}/y")
        assert get(f"{server.url}/x") == [b"A"]
    assert [path for path, _, _ in server.requests] == ["/robots.txt", "/x", "/robots.txt", "/a"]


def test_an_unreachable_robots_txt_is_a_temporary_failure(get, server):
    server.routes["/robots.txt"] = answer(500)
    assert get(f"{server.url}/a") == ["server_error"]
    assert server.paths == []


def test_an_opt_out_is_final(get, server):
    server.routes["/x"] = answer(body=b"X", headers=[("X-Robots-Tag", "nofollow"), ("x-robots-tag", "NoAI")])
    assert get(f"{server.url}/x") == ["opted_out"]
    assert server.paths == ["/x"]


@pytest.mark.parametrize(
    ("tag", "rule"),
    [
        ("noai, max-image-preview:large", "noai"),
        ("max-image-preview:none", None),
        ("none", "none"),
        ("otherbot: noindex, noai", None),
        ("otherbot: nofollow, VLTK: noimageai", "noimageai"),
        ("otherbot: max-snippet: 5, noindex", None),
        ("unavailable_after: Friday, 25 Jun 2100 15:00:00 GMT, noml", "noml"),
    ],
)
def test_x_robots_tag(tag, rule):
    assert opt_out([tag]) == rule


def test_retry_after_is_seconds_or_a_date():
    assert retry_after_seconds("7") == 7
    assert retry_after_seconds(formatdate(time.time() + 100, usegmt=True)) == pytest.approx(100, abs=5)
    assert retry_after_seconds("soon") is retry_after_seconds("") is None


def test_retry_after_pauses_the_whole_host_and_no_other(get, server):
    server.routes["/x"] = in_turn(answer(429, headers={"Retry-After": "1"}), answer(body=b"X"))
    with serve({"/c": b"C"}) as other:
        assert get(f"{server.url}/x", f"{server.url}/a", f"{other.url}/c", per_host=1) == [b"X", b"A", b"C"]
    refused, *later = [at for path, _, at in server.requests if path != "/robots.txt"]
    assert min(later) - refused > 0.99
    assert other.requests[-1][2] < min(later)


def test_retry_after_holds_for_requests_that_were_already_queued(get, server):
    server.routes["/x"] = in_turn(answer(429, headers={"Retry-After": "1"}), answer(body=b"X"))
    assert get(f"{server.url}/x", f"{server.url}/a", f"{server.url}/b", in_flight=1) == [b"X", b"A", b"B"]
    refused, *later = [at for path, _, at in server.requests if path != "/robots.txt"]
    assert min(later) - refused > 0.99


def test_retry_after_delays_a_redirect(get, server):
    server.routes["/x"] = answer(302, headers={"Location": "/a", "Retry-After": "1"})
    server.routes["/y"] = answer(302, headers={"Location": "/b", "Retry-After": "3600"})
    assert get(f"{server.url}/x", f"{server.url}/y") == [b"A", "timeout"]
    times = {path: at for path, _, at in server.requests}
    assert times["/a"] - times["/x"] > 0.99 and "/b" not in times


def test_a_host_that_allows_fewer_requests_at_once_is_given_fewer(get, server):
    room = threading.Semaphore(4)

    def route(handler):
        if not room.acquire(blocking=False):
            return answer(429, headers={"Retry-After": "1"})(handler)
        time.sleep(0.03)
        room.release()
        return answer(body=b"X")(handler)

    server.routes["/x"] = route
    assert get(*[f"{server.url}/x"] * 60) == [b"X"] * 60
    assert 60 < len(server.paths) <= 65


def test_a_403_for_some_images_does_not_put_a_host_off_limits(get, server):
    server.routes["/x"] = answer(403)
    urls = [server.url + path for path in ["/a", *["/x"] * 30, "/b"]]
    assert get(*urls, per_host=1) == [b"A", *["forbidden"] * 30, b"B"]


def test_a_long_retry_after_defers_the_rows(get, server):
    server.routes["/x"] = answer(503, headers={"Retry-After": "3600"})
    assert get(f"{server.url}/x", f"{server.url}/a", per_host=1) == ["rate_limited"] * 2
    assert server.paths == ["/x"]


def test_private_addresses_are_refused_however_they_are_written(get, server, names):
    hosts = ("127.0.0.1", "inside.test", "127.1", "2130706433", "[::ffff:127.0.0.1]")
    assert get(*(f"http://{host}:{server.server_port}/a" for host in hosts), allow_private=False) == [
        "private_address"
    ] * len(hosts)
    assert server.requests == []


def test_a_redirect_cannot_lead_into_the_private_network(get, server, names, monkeypatch):
    """The outside world is a proxy, which answers for a name that only it knows."""
    with serve({"http://gone.test/x": redirect(f"{server.url}/a"), "http://gone.test/y": b"Y"}) as proxy:
        proxy.routes["http://gone.test/robots.txt"] = redirect(f"{server.url}/robots.txt")
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert get("http://gone.test/x", "http://gone.test/y", allow_private=False) == [
            "private_address",
            b"Y",
        ]
        assert server.requests == []
        assert get("http://gone.test/x") == [b"A"]
    assert server.paths == ["/a"]


@pytest.mark.parametrize("proxy", ["socks5://127.0.0.1:{}", "127.0.0.1:{}x"])
def test_a_proxy_that_cannot_be_used_is_explained(get, server, names, monkeypatch, proxy):
    monkeypatch.setenv("http_proxy", proxy.format(server.server_port))
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(VltkError, match="set http_proxy"):
        get("http://gone.test/x")


def test_which_addresses_are_public():
    private = (
        "10.1.2.3 192.168.0.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 ::1 fd00::1 fe80::1 64:ff9b::a00:1"
    )
    assert not any(map(is_public, private.split()))
    assert all(map(is_public, ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::5db8:d822"]))


def test_names_are_looked_up_once_unless_the_resolver_was_busy(get, server, names):
    urls = [
        f"http://{host}.test:{server.server_port}/a" for host in ("one", "gone", "flaky") for _ in range(20)
    ]
    assert get(*urls) == [b"A"] * 20 + ["dns"] * 20 + [b"A"] * 20
    assert sorted(names) == ["flaky.test", "flaky.test", "gone.test", "one.test"]


def test_a_small_resolver_is_not_swamped(get, server, names, monkeypatch):
    room, look_up, turned_away = threading.Semaphore(20), socket.getaddrinfo, []

    def getaddrinfo(host, *arguments, **options):
        if not room.acquire(blocking=False):
            turned_away.append(host)
            raise socket.gaierror(socket.EAI_AGAIN, "try again")
        time.sleep(0.02)
        room.release()
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    assert get(*(f"http://{n % 50}.test:{server.server_port}/a" for n in range(200))) == [b"A"] * 200
    assert len(names) == 50 and not turned_away


def test_certificates_are_verified(get, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with serve({"/a": b"A"}, tls=context) as server:
        assert get(f"{server.url}/a") == ["tls"]
        assert get(f"{server.url}/a", verify_tls=False) == [b"A"]
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert get(f"{server.url}/a") == [b"A"]


@pytest.mark.parametrize(
    "raw",
    [b"", b"not http\r\n\r\n", b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: 3\r\n\r\nabc"],
)
def test_a_broken_server_costs_its_row(get, server, raw):
    def route(handler):
        handler.wfile.write(raw)
        handler.close_connection = True

    server.routes["/x"] = route
    assert get(f"{server.url}/x", f"{server.url}/a") == ["connection", b"A"]


def test_a_bug_is_raised_and_not_booked_as_a_failure(get, server, monkeypatch):
    monkeypatch.setattr(client, "opt_out", lambda tags: tags.missing)
    with pytest.raises(AttributeError):
        get(f"{server.url}/a")


def test_a_slow_reader_holds_the_downloads_back(server, tmp_path):
    arrivals = download_all([f"{server.url}/a"] * 400, QUICK, Crew(tmp_path / "turns"))
    next(arrivals)
    time.sleep(0.5)
    assert len(server.paths) < 60
    assert len(list(arrivals)) == 399


def test_slow_hosts_are_given_more_requests_at_once_up_to_the_limit(get, server):
    server.routes["/x"] = answer(body=b"X", delay=0.5)
    assert get(*[f"{server.url}/x"] * 120, per_host=120, in_flight=60) == [b"X"] * 120
    assert 40 < server.most_at_once <= 60


def test_urls_are_drawn_as_needed_and_a_slow_one_holds_up_no_later_client(server, tmp_path, monkeypatch):
    for name, value in {"WINDOW": 8, "BATCH": 1, "URLS_A_CLIENT": 10, "SPAN": 30}.items():
        monkeypatch.setattr(many, name, value)
    released = threading.Event()
    server.routes["/slow"] = lambda handler: released.wait(20) and answer(body=b"S")(handler)
    urls = iter([f"{server.url}/slow", *[f"{server.url}/a"] * 35])
    arrivals = download_all(urls, QUICK, Crew(tmp_path / "turns"))
    positions = [next(arrivals)[0]]
    assert length_hint(urls) == 28
    positions += [next(arrivals)[0] for _ in range(28)]
    assert sorted(positions) == list(range(1, 30))
    released.set()
    assert next(arrivals) == (0, Body(b"S")) and length_hint(urls) == 6
    assert len(list(arrivals)) == 6
    assert len(server.requests) == 36 + 4  # each client reads robots.txt afresh
