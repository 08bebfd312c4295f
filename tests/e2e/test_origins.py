"""What web pages may do to a server that has no key and lists no origin."""

import json

import pytest

from tests.support.access import cors_headers, preflight

STRANGER = "https://stranger.example"
BODY = json.dumps({"feed": {"x": [0] * 13}})


def test_cors_is_off_by_default(zoo):
    replies = [preflight(zoo, "/house/prediction", STRANGER), zoo.post("house", BODY, {"Origin": STRANGER})]
    for reply in replies:
        assert "--cors-origin" in reply.error(403, "PERMISSION_DENIED")
    replies += [zoo.request("GET", "/house/metadata", None, {"Origin": STRANGER})]
    assert [cors_headers(reply) for reply in replies] == [{}] * 3
    assert zoo.post("house", BODY, {"Origin": f"http://{zoo.http}"}).status == 200
    # As behind a reverse proxy that rewrites Host.
    assert zoo.post("house", BODY, {"Origin": STRANGER, "Sec-Fetch-Site": "same-origin"}).status == 200


@pytest.mark.parametrize("path", ["/", "/house/metadata", "/house/prediction", "/v2/repository/models/house/unload"])
def test_a_page_whose_own_name_was_pointed_at_the_server_is_refused(zoo, path):
    headers = {"Host": "stranger.example:9292", "Sec-Fetch-Site": "same-origin"}
    for method in ("GET", "POST"):
        reply = zoo.request(method, path, BODY, headers)
        assert reply.status == 403
        assert "--allowed-host" in str(reply.json["error"])


@pytest.mark.parametrize("verb", ["load", "unload"])
@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": STRANGER},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"},
    ],
)
def test_no_page_from_another_origin_loads_or_unloads(zoo, verb, headers):
    path = f"/v2/repository/models/house/{verb}"
    reply = zoo.request("POST", path, "{}", {"Content-Type": "text/plain", **headers})
    assert reply.status == 403
    assert "cannot load or unload" in reply.json["error"]
    # A link or an image sends no Origin.
    assert zoo.get(path).status == 405
