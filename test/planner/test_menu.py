"""One frontier over several offers, on graphs of plain numbers."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from planner.test_planner import random_problem

from memory_saving_gradients._planner.menu import Lead, Menu, Offer
from memory_saving_gradients._planner.problem import Chunks, Op, Problem


def looping(problem, at, growing, turn):
    chunks = Chunks(length=64, rows=8, largest=growing // 2, growing=growing, fixed=500, turn=turn)
    chunks, ops = replace(chunks, kept=8), list(problem.ops)
    ops[at] = replace(ops[at], chunks=chunks, scratch=chunks.scratch(chunks.rows))
    return replace(problem, ops=tuple(ops))


def menu_of(seed):
    """The step itself, and the same with tensors of a third the size and two loops."""
    problem = random_problem(seed, 10)
    small = replace(problem, sizes=tuple(size // 3 for size in problem.sizes))
    chunked = looping(looping(small, 4, 90_000, 0.2), 15, 200_000, 0.5)
    return Menu([Offer(problem, 0, "plain"), Offer(chunked, 4, "chunked")], 80, float("inf"))


@pytest.mark.parametrize("seed", range(3))
def test_no_limit_gives_a_plan_that_another_beats_and_each_plan_has_the_peak_it_names(seed):
    def pick(limit):
        menu = menu_of(seed)
        return menu.quickest(limit, lambda c: c.peak + c.spread / 2) or menu.leanest()

    plans = [pick(limit) for limit in np.geomspace(3000, 70_000, 12)]
    assert {plan.offer.change for plan in plans} == {"plain", "chunked"}
    assert [plan.peak for plan in plans] == [plan.trace().peak for plan in plans]
    for tight, loose in itertools.pairwise(plans):
        assert tight.peak <= loose.peak and tight.seconds >= loose.seconds


def test_each_loop_takes_the_rows_that_fit_beside_what_is_alive():
    ops = Op((), (0,)), Op((0,), (1,)), Op((1,), (2,))
    problem = Problem(ops, 3, (40_000, 1000, 1000), is_rounded=False)
    menu = Menu([Offer(looping(looping(problem, 1, 64_000, 1), 2, 64_000, 1), 0, None)], 1e3, 1e9)
    assert menu.quickest(60_000, lambda c: c.peak).rows == {1: 16, 2: 32}


@pytest.mark.parametrize(("limit", "rows"), [(41_000, 16), (50_000, 22), (90_000, 32)])
def test_at_a_floor_that_another_op_sets_a_loop_takes_half_of_its_room(limit, rows):
    ops = Op((), (0,)), Op((0,), (1,), scratch=38_000)
    problem = looping(Problem(ops, 2, (1000, 1000), is_rounded=False), 0, 64_000, 1)
    floor = Menu([Offer(problem, 0, None)], 1e3, 1e9).leanest()
    smaller = floor.with_smaller_chunks(limit)
    assert floor.rows == {0: 32} and smaller.rows == {0: rows}
    assert smaller.peak == smaller.trace().peak == floor.peak == 40_000


def test_a_loop_that_sets_the_floor_keeps_its_rows():
    problem = looping(Problem((Op((), (0,)),), 1, (10**6,), is_rounded=False), 0, 64_000, 50)
    floor = Menu([Offer(problem, 0, None)], 1, 1e9).leanest()
    assert floor.rows[0] > 1 and floor.with_smaller_chunks(floor.peak) is floor


def test_a_lead_that_cannot_win_is_not_followed():
    followed, problem = [], random_problem(0, 10)
    leads = [
        Lead(seconds, peak, lambda name=name: followed.append(name) or [])
        for name, seconds, peak in [("slow", 1e3, 0), ("large", 0, 10**9), ("promising", 0, 0)]
    ]
    offer = Offer(problem, 0, None)
    assert Menu([offer, *leads], 80, 1e12).quickest(offer.lowest.peak, lambda c: c.peak)
    assert followed == ["promising"]


@pytest.mark.parametrize("limit", [900, 1000, 1005, 1010])
def test_a_plan_that_crawls_for_next_to_no_memory_is_never_taken(limit):
    def offer(size, seconds):
        return Offer(Problem((Op((), (0,)),), 1, (size,), is_rounded=False), seconds, size)

    late = Lead(10, 1010, lambda: [offer(1010, 10)])
    menu = Menu([offer(1000, 500), late, offer(1100, 0)], 80, 1e9)
    assert (menu.quickest(limit, lambda c: c.peak) or menu.leanest()).offer.change == 1010
