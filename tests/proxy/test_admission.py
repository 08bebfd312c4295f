"""The caps on requests in flight, and whose cap a request counts against."""

import contextlib

import pytest

from opserve_protos.errors import Overloaded
from opserve_proxy.admission import InFlight, Ticket
from opserve_proxy.factory import create_app
from opserve_proxy.upstream import Upstream
from tests.support.access import proxy_settings

MIB = 2**20


def fill(in_flight, model, size=0):
    """The tickets of as many requests as are admitted."""
    tickets = []
    with contextlib.suppress(Overloaded):
        while True:
            ticket = Ticket(in_flight)
            ticket.admit(model)
            ticket.hold(size)
            tickets.append(ticket)
    return tickets


def finish(tickets):
    for ticket in tickets:
        with ticket:
            pass


@pytest.mark.parametrize(("max_requests", "size"), [(64, 0), (1000, 8 * MIB)])
def test_each_model_takes_half_of_what_is_left_and_gives_it_back(max_requests, size):
    in_flight = InFlight(max_requests, 64 * MIB)
    for _ in range(2):
        held = [fill(in_flight, model, size) for model in "abcd"]
        assert list(map(len, held)) == [32, 16, 8, 4]
        finish(ticket for tickets in held for ticket in tickets)
    assert not in_flight.by_model


def test_the_cap_holds_over_any_number_of_models_but_not_for_a_health_check():
    in_flight = InFlight(64, MIB)
    assert sum(len(fill(in_flight, str(number))) for number in range(100)) == 64
    Ticket(in_flight).admit("/health/live", always=True)


def test_a_request_takes_its_bytes_to_the_model_that_its_body_names():
    in_flight = InFlight(1000, 64 * MIB)
    for ticket in fill(in_flight, "/v1/embeddings", 64 * MIB):
        ticket.admit("a")
    assert (len(fill(in_flight, "a", MIB)), len(fill(in_flight, "/v1/embeddings", 64 * MIB))) == (0, 2)


def test_a_servers_refusal_lowers_the_cap_until_answers_raise_it():
    in_flight = InFlight(200, MIB)
    tickets = fill(in_flight, "a")
    for ticket in tickets[40:]:
        with ticket:
            ticket.answered("its queue is full")
    with pytest.raises(Overloaded, match="its queue is full"):
        Ticket(in_flight).admit("a")
    with tickets[0]:
        tickets[0].answered(None)
    later = fill(in_flight, "a")
    assert len(later) == 2
    finish([*tickets, *later])
    assert len(fill(in_flight, "a")) == 100


@pytest.mark.parametrize(
    ("path", "body", "model"),
    [
        ("/a/b/prediction", b'{"feed": {"model": "sedan"}}', "a/b"),
        ("/v2/models/a/b/versions/2/infer", b"{}", "a/b"),
        ("/v2/models/é/infer", b"{}", "é"),
        ("/taskflow/a", b"{}", "taskflow/a"),
        ("/GeneralModelService/inference", b"{}", "in-header"),
        ("/v1/embeddings", b'{"input": "\\"model\\": \\"b\\"", "model": "a"}', "a"),
        pytest.param("/v1/embeddings", b'{"input": "%s", "model":"a"}' % (b"x" * 10**5), "a", id="at the end"),
    ],
)
def test_every_dialect_counts_against_the_model(path, body, model):
    environ = {"REQUEST_METHOD": "POST", "PATH_INFO": path.encode().decode("latin-1"), "HTTP_X_MODEL": "in-header"}
    dialect = create_app(proxy_settings(), Upstream(proxy_settings())).dialect_at(environ["PATH_INFO"])
    assert (dialect.model_in_body(body) if dialect.model_in_body else dialect.model_in_head(environ)) == model
