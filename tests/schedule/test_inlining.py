"""What the conformance cases leave out."""

from dataclasses import replace

import numpy as np
import pytest
from nest_interpreter import interpret_nest
from schedule_harness import TARGET, schedule_of
from scheduled_kernels import (
    assert_refused,
    chain,
    check,
    cluster_of,
    matmul,
    moments,
    normalise,
    numbers,
    positions,
    scale_rows,
    spread,
)

import axloom
from axloom.compiler.loops.compaction import compact
from axloom.compiler.loops.threads import synchronize_threads
from axloom.compiler.schedule.lowering import lower
from axloom.compiler.schedule.phases import users_schedule
from axloom.errors import ScheduleError

X = numbers(6, 16)


def split_chain():
    s = chain.schedule(X)
    s["y"].split("j", 8)
    s["y"].replay()
    return s


@pytest.mark.parametrize(
    ("position", "taken", "elements"),
    [
        (0, 0, 96),
        (1, 1, 16),
        (2, 2, 8),
        (3, 3, 1),
        (-1, 3, 1),
        (-2, 2, 8),
        (-4, 0, 96),
        ("jo", 2, 8),
    ],
)
def test_a_temporary_keeps_the_product_of_the_remaining_extents(position, taken, elements):
    s = split_chain()
    s["y"].inline(position)
    assert positions(s, "xtuy") == [0, taken, taken, taken]
    assert [s[name].max_producer_position for name in "tuy"] == [0, taken, taken]
    assert check(chain, s, X) == {"t": elements, "u": elements}


@pytest.mark.parametrize("position", [4, -5])
def test_a_position_out_of_range(position):
    s = split_chain()
    reason = rf"y: position {position} is out of range, as it has 3 loops, \[i, jo, ji\]"
    assert_refused(s, lambda: s["y"].inline(position), reason)
    assert_refused(s, lambda: s["t"].compute_at("y", position), reason)


def test_positions_only_rise():
    s = split_chain()
    s["y"].inline(2)
    s["y"].inline(1)
    assert positions(s, "tuy") == [2, 2, 2]


def test_sizes_omit_reductions_and_broadcasts():
    s = normalise.schedule(X)
    assert check(normalise, s, X) == {"e": 96, "s": 6}
    s = spread.schedule(X, X[:, :1])
    assert check(spread, s, X, X[:, :1]) == {"t": 6}


@pytest.mark.parametrize("mode", ["standard", "best_effort", "most_inlined"])
def test_a_value_is_hoisted_out_of_an_innermost_broadcast(mode):
    s = spread.schedule(X, X[:, :1])
    s["y"].inline(mode=mode)
    assert positions(s, "ty") == [1, 2]
    assert "  t[0] = " in str(s) and "    t[0] = " not in str(s)
    assert check(spread, s, X, X[:, :1]) == {"t": 1}


def test_a_broadcast_further_out_is_shared_and_takes_the_real_extent():
    s = spread.schedule(X, X[:, :1])
    s["y"].reorder("j", "i")
    s["t"].compute_at("y", -1)
    assert (s["t"].loops, s["t"].position) == (("j", "i"), 2)
    assert check(spread, s, X, X[:, :1]) == {"t": 1}


@pytest.mark.parametrize(("position", "elements"), [(1, 5), (2, 1)])
def test_a_producer_follows_a_loop_that_merges_in_an_axis_it_lacks(position, elements):
    s = scale_rows.schedule(X, X[0])
    s["y"].split(s["y"].merge("i"), 5)
    s["t"].compute_at("y", position)
    assert s["t"].loops == ("jo", "ji")
    assert check(scale_rows, s, X, X[0]) == {"t": elements}


@pytest.mark.parametrize("marked", ["u", "y"], ids=["its own", "its consumer's"])
@pytest.mark.parametrize(
    ("mark", "standard", "otherwise"),
    [("vectorize", None, 2), ("group", None, 2), ("unroll", 3, 2), ("thread", 3, 3)],
)
def test_marks_that_limit(marked, mark, standard, otherwise):
    for mode in ("standard", "best_effort", "most_inlined"):
        s = split_chain()
        getattr(s[marked], mark)("ji")
        if mode == "standard" and standard is None:
            reason = f"u, loop ji: position 3 is past the limit of 2: .* marked {mark}"
            assert_refused(s, lambda s=s: s["y"].inline(selected=["u"]), reason)
            continue
        s["y"].inline(mode=mode, selected=["u"])
        assert s["u"].position == (standard if mode == "standard" else otherwise)
    check(chain, s, X)


def test_an_uninlinable_loop_stops_its_tensor_and_that_one_s_producers():
    s = split_chain()
    assert_refused(s, lambda: s["y"].inline(uninlinable=[("u", "jo")]), "u, loop jo: .*uninlinable")
    s["y"].inline(mode="most_inlined", uninlinable=[("u", "jo")])
    assert positions(s, "tuy") == [1, 1, 3]
    assert check(chain, s, X) == {"t": 16, "u": 16}


def test_tensors_that_are_not_selected_only_pass_the_position_on():
    s = split_chain()
    s["y"].inline(2, selected=["t"])
    assert positions(s, "tuy") == [2, 0, 0]
    assert check(chain, s, X) == {"t": 8, "u": 96}


def test_the_mapped_position_is_passed_on_and_not_the_clamped_one():
    s = split_chain()
    s["y"].inline(mode="best_effort", uninlinable=[("y", "jo")])
    assert positions(s, "tuy") == [3, 1, 1]


def test_the_trace_shows_each_step_and_what_stopped_it():
    s = normalise.schedule(X)
    s["y"].inline(mode="best_effort")
    assert s.trace.splitlines() == [
        "y: the reference, position 2, computed at 2",
        "e: producer of y, position 2, computed at 1; not in j: all of it must persist: "
        "it is needed before and after s",
        "x: producer of e, position 2, passed on",
        "s: consumer of e, position 2, computed at 1; not in r: it is reduced, "
        "so consumers would read partial results",
    ]
    assert check(normalise, s, X) == {"e": 16, "s": 1}


def test_inline_transforms_nothing_and_names_the_loop_without_a_counterpart():
    s = chain.schedule(X)
    s["y"].split("j", 8)
    assert_refused(s, lambda: s["y"].inline(2), "y, loop jo: .* no loop of its producer u")
    s["y"].inline(2, mode="best_effort")
    assert (s["u"].loops, s["u"].position) == (("i", "j"), 1)


def test_replay_undoes_what_is_in_the_way_and_keeps_the_rest():
    s = chain.schedule(X)
    s["t"].split("i", 2)
    s["t"].split("j", 4)
    s["u"].merge("i")
    s["y"].split("i", 3)
    s["y"].replay(2)
    assert (s["t"].loops, s["u"].loops) == (("io", "ii", "jo", "ji"), ("io", "ii", "j"))
    assert "ii < 2" not in str(s)
    check(chain, s, X)


def test_replay_takes_the_mark_off_a_loop_that_it_undoes():
    s = chain.schedule(X)
    s["t"].unroll("j")
    s["y"].split("j", 4)
    s["t"].compute_at("y", -1)
    assert "unroll" not in str(s)
    assert check(chain, s, X) == {"t": 1, "u": 1}


def test_replay_does_not_disturb_shared_loops():
    s = chain.schedule(X)
    s["t"].compute_at("u", 1)
    s["y"].split("i", 2)
    assert_refused(s, s["y"].replay, "u, loop i: it is shared with a producer")
    assert_refused(s, lambda: s["t"].split("i", 2), "t, loop i: it is shared with its consumers")


@pytest.mark.parametrize("mode", ["standard", "best_effort", "most_inlined"])
def test_siblings_must_be_alike(mode):
    s = moments.schedule(X)
    s["b"].split("i", 2)
    reason = r"a has the loops \[i, r\] and b has \[io, ii, r\], but siblings"
    assert_refused(s, lambda: s["y"].inline(1, mode=mode), reason)
    assert_refused(s, s.compile, reason)
    s["b"].replay()
    s["b"].inline(2, mode=mode)
    assert positions(s, "ab") == [2, 2]
    assert "a: sibling of b" in s.trace
    assert check(moments, s, X) == {"a": 1, "b": 1}


def test_a_consumer_between_two_others_joins_their_loop():
    @axloom.kernel
    def diamond(x):
        t = axloom.compute(x.shape, lambda i, j: x[i, j] * 2, name="t")
        u = axloom.compute(x.shape, lambda i, j: t[i, j] + 1, name="u")
        v = axloom.compute(x.shape, lambda i, j: u[i, x.shape[1] - 1 - j], name="v")
        return axloom.compute(x.shape, lambda i, j: v[i, j] * t[i, j], name="y")

    s = diamond.schedule(X)
    assert_refused(s, lambda: s["t"].inline(2, selected=["t"]), "loop j: .* must stand in it too")
    s["t"].inline(2, mode="best_effort", selected=["t"])
    assert positions(s, "tuv") == [1, 0, 0]
    assert "t: back to 1" in s.trace
    assert check(diamond, s, X) == {"t": 16, "u": 16, "v": 16}


def test_a_clone_frees_the_consumer_that_another_held_back():
    s = normalise.schedule(X)
    twin = s["e"].clone("s")
    s.inline()
    assert check(normalise, s, X) == {"e": 1, twin.name: 1, "s": 1}


@pytest.mark.parametrize(("l2_bytes", "position"), [(512 << 10, 0), (1 << 10, 1)])
def test_a_cheap_tensor_is_repeated_only_if_it_would_overflow_the_cache(l2_bytes, position):
    @axloom.kernel
    def weighted(x, w):
        n = len(w)
        table = axloom.compute((n, n), lambda j, k: w[j] * w[k], name="table")

        def element(i, j, q):
            return axloom.sum_over(n, lambda k: table[j, k] * x[i, q, k])

        return axloom.compute((len(x), n, x.shape[1]), element, name="y")

    cluster = weighted.schedule(numbers(2, 64, 32), numbers(32))._cluster
    s = schedule_of(cluster, replace(TARGET, l2_bytes=l2_bytes))
    s.inline()
    assert s["table"].position == position


@pytest.mark.parametrize(
    ("is_mirrored", "elements"), [(False, 1), (True, 8)], ids=["local", "shared"]
)
def test_gpu_buffers_omit_blocks_and_local_ones_threads_too(is_mirrored, elements):
    @axloom.kernel
    def rows(x):
        t = axloom.compute(x.shape, lambda i, j: x[i, j] * 2, name="t")
        return axloom.compute(x.shape, lambda i, j: t[i, 7 - j if is_mirrored else j], name="y")

    x = numbers(6, 8)
    s = rows.schedule(x)
    s["y"].inline(1)
    s["y"].block("i")
    s["t", "y"].thread("j")
    nest = compact(synchronize_threads(lower(users_schedule(cluster_of(s), TARGET))))
    assert [buffer.size for buffer in nest.temporaries] == [elements]
    assert len(nest.shared) == is_mirrored
    np.testing.assert_array_equal(interpret_nest(nest, [x])[0], rows(x))


def test_a_parallel_reduction_needs_a_combine():
    s = matmul.schedule(X, X.T)
    outer, inner = s["c"].split("r", 4)
    s["c"].reorder(outer, "i", "j")
    assert_refused(s, lambda: s["c"].parallel(outer), "c, loop ro: it is reduced, .* use rfactor")
    s["c"].rfactor(inner).parallel(outer)
    assert len(axloom.explain(s.compile(), X, X.T).kernels) == 2
    check(matmul, s, X, X.T)


def test_a_producer_s_parallel_loop_cannot_be_a_consumer_s_reduction():
    s = normalise.schedule(X)
    s["e"].clone("y")
    s["e"].reorder("j", "i")
    s["s"].reorder("r", "i")
    s["e"].compute_at("s", 1)
    with pytest.raises(ScheduleError, match="s, loop r: it is parallel, and nothing would combine"):
        s["e"].parallel("j")


def test_siblings_lose_their_broadcasts_together():
    x = numbers(6, 1)
    s = moments.schedule(x)
    s["a"].squeeze()
    s["b"].split("i", 2)
    s["b"].replay()
    assert s["a"].loops == s["b"].loops == ("io", "ii")
    check(moments, s, x)
