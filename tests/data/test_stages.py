"""Mixtures that change during a run, and the order as an island gets it through the syncer."""

import threading
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from diloco_cli.data import fetched_order
from diloco_cli.data.fetched_order import FetchedOrder, GroupServer
from diloco_cli.data.mixtures import Mixtures
from diloco_cli.data.order import DataOrder
from diloco_cli.errors import InputError, OutageError
from diloco_cli.protocol.positions import Positions
from diloco_cli.spec.data import Stage
from support.corpora import DOCUMENTS, corpus_of, provided, saved
from support.specs import make_spec

TWO_SOURCES = "data=text", "data.paths=[a,b]"
WEIGHTS = st.lists(st.sampled_from([0, 1, 2, 7]), min_size=3, max_size=3).filter(any)


@given(st.lists(WEIGHTS, min_size=3, max_size=3))
def test_each_stage_has_its_shares_and_each_source_goes_on_where_it_was(weights):
    stages = tuple(Stage(at_share=at, weights=later) for at, later in zip((0.25, 0.6), weights[1:], strict=True))
    spec = make_spec(*TWO_SOURCES, "train.tokens=6400", "train.seq_len=16").with_values("data", stages=stages)
    shares = [np.divide(stage, sum(stage)).tolist() for stage in weights]
    mixtures = Mixtures(spec, shares)
    picks = [mixtures.pick(position) for position in range(400)]
    for (start, stop), stage_shares in zip([(0, 100), (100, 240), (240, 400)], shares, strict=True):
        counts = Counter(pick.source for pick in picks[start:stop])
        assert [counts[source] for source in range(3)] == pytest.approx(np.multiply(stage_shares, stop - start), abs=2)
    for source, taken in enumerate(mixtures.taken_before(400)):
        assert [pick.number for pick in picks if pick.source == source] == list(range(taken))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.stages=[{at_share:0.5,weights:[1,2]}]"], "needs data.weights"),
        (["data.weights=[1,1]", "data.stages=[{at_share:0.5,weights:[1]}]"], "stages.0.weights has 1 entries"),
        (["data.weights=[1,1]", "data.stages=[{at_share:0.5,weights:[0,0]}]"], "must have a weight above 0"),
        (["data.weights=[1,1]", "data.stages=[{at_share:90,weights:[1,2]}]"], "at_share"),
        (["data.weights=[1,1]", "data.stages=[{at_share:0.5,weights:[1,2]},{at_share:0.4,weights:[1,2]}]"], "in order"),
    ],
)
def test_stages_that_make_no_sense_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        make_spec(*TWO_SOURCES, *overrides)


def test_a_source_that_is_not_trained_on_is_still_measured(tmp_path):
    paths = [saved(tmp_path, "".join(DOCUMENTS[number::2]), f"{number}.txt") for number in range(2)]
    _, unused = corpus_of(*paths, weights=(1, 0), held_out=0.2).samples(tokens=50 * 16)
    assert len(unused) == 5


@pytest.fixture
def spec(tmp_path):
    return make_spec("train.seq_len=16").model_copy(update={"data": provided(saved(tmp_path, "".join(DOCUMENTS))).data})


class Syncer:
    def __init__(self, spec):
        self._server, self.asked, self.is_up = GroupServer(spec), [], True
        self.answers = threading.Semaphore(0)

    def __call__(self, group):
        try:
            if not self.is_up:
                raise OutageError("the syncer", "it is down", "read")
            self.asked.append(group)
            return self._server(group)
        finally:
            self.answers.release()

    def wait_for(self, requests):
        for _ in range(requests):
            assert self.answers.acquire(timeout=60)


def test_rows_that_a_step_needs_do_not_wait_behind_the_rest_of_the_lease(spec):
    server, is_over = fetched_order.GroupServer(spec), threading.Event()

    def fetch(number):
        assert number == 9 or is_over.wait(60)
        return server(number)

    with FetchedOrder(spec, fetch) as order:
        order.expect(Positions([(0, 400)]))
        np.testing.assert_equal(order.rows([300]), DataOrder.of(spec).rows([300]))
        assert not any(request.done() for number, request in order._groups.items() if number != 9)
        is_over.set()


def test_an_island_fetches_what_it_leases_ahead_and_trains_through_an_outage(spec, monkeypatch):
    monkeypatch.setattr(fetched_order, "_MAX_HELD_TOKENS", 3 * 32 * 17)
    syncer = Syncer(spec)
    with FetchedOrder(spec, syncer) as order:
        order.expect(Positions([(40, 96), (320, 400)]))
        syncer.wait_for(3)
        assert sorted(syncer.asked) == [1, 2, 10]

        syncer.is_up = False
        positions = [40, 95, 320]
        np.testing.assert_equal(order.rows(positions), DataOrder.of(spec).rows(positions))
        order.expect(Positions([(321, 400)]))
        syncer.wait_for(2)
        with pytest.raises(OutageError):
            order.rows([360])

        syncer.is_up = True
        np.testing.assert_equal(order.rows([360, 40]), DataOrder.of(spec).rows([360, 40]))
        assert sorted(syncer.asked) == [1, 1, 2, 10, 11]
