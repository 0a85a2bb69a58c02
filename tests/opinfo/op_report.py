"""The summary of a run, and its verdict."""

import collections
import textwrap

from core_calls import CORE_CALLS
from op_coverage import core_overloads


def report(outcomes, is_complete, verbose=False):
    """Prints what happened, and returns whether all is well."""
    print(f"{'mode':<10}{'operators':>10}{'samples':>9}{'passed':>9}{'set aside':>11}{'failed':>8}")
    for mode in [*dict.fromkeys(outcome.mode for outcome in outcomes), "all"]:
        own = [outcome for outcome in outcomes if mode in (outcome.mode, "all")]
        passed = sum(outcome.passed for outcome in own)
        aside, failed = sum(len(o.set_aside) for o in own), sum(len(o.failed) for o in own)
        operators, samples = len({outcome.operator for outcome in own}), passed + aside + failed
        print(f"{mode:<10}{operators:>10}{samples:>9}{passed:>9}{aside:>11}{failed:>8}")
    _report_coverage(outcomes)
    aside = collections.Counter()
    for outcome in outcomes:
        aside[outcome.operator] += len(outcome.set_aside)
    _listed("Set aside, as eager or aot_eager fails too", (f"{k}:{n}" for k, n in (+aside).items()))
    for outcome in outcomes if verbose else ():
        for line in outcome.set_aside:
            print(f"SET ASIDE {outcome.operator} {outcome.mode} {line}")
    problems = list(_problems(outcomes, is_complete))
    print(
        *problems, f"{len(problems)} problems, {sum(o.seconds for o in outcomes):.0f} s", sep="\n"
    )
    return not problems


def _report_coverage(outcomes):
    compiled = {outcome.operator for outcome in outcomes if outcome.graphs}
    mixed = {outcome.operator for outcome in outcomes if outcome.fallbacks}
    print(f"\n{len(compiled - mixed)} operators ran natively, and {len(mixed)} with a fallback.")
    _listed("Never handed to the back end", {outcome.operator for outcome in outcomes} - compiled)
    native = {name for outcome in outcomes for name in outcome.native}
    fallen = {name for outcome in outcomes for name in outcome.fallbacks}
    core = core_overloads()
    print(f"\n{len(native)} ATen overloads ran natively, {len(native & core)} of them Core ATen.")
    _listed("Always fell back", fallen - native)
    _listed("Fell back for some arguments", fallen & native)


def _problems(outcomes, is_complete):
    for outcome in outcomes:
        where = f"{outcome.operator} {outcome.mode}"
        yield from (f"FAILED {where} {line}" for line in outcome.failed)
        yield from (f"FELL BACK {where} {name}: {why}" for name, why in outcome.forbidden.items())
    if is_complete:
        seen = {name for o in outcomes if o.passed for name in (*o.native, *o.fallbacks)}
        seen |= {o.operator for o in outcomes if o.operator in CORE_CALLS and o.passed and o.graphs}
        yield from (f"NEVER RAN {name}" for name in sorted(core_overloads() - seen))


def _listed(heading, names):
    names = sorted(name.removeprefix("aten.").removesuffix(".default") for name in names)
    if names:
        print(f"\n{heading} ({len(names)}):")
        print(textwrap.indent(textwrap.fill(" ".join(names), 98, break_on_hyphens=False), "  "))
