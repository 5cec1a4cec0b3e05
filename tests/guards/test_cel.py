"""The language: it agrees with the CEL library but on numbers, and its mistakes show early."""

import random
import tracemalloc

import pytest
from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_lists, ext_math, ext_optional, ext_strings

from proxy.guards.cel.evaluator import Evaluator
from proxy.guards.cel.syntax import parse
from proxy.guards.expressions import BadExpression, Undecided, check, mistakes
from proxy.guards.facts import Tools
from proxy.guards.history import History
from tests.guards.test_facts import scope, step, tool, verdict

#: By type, the forms of an expression. A capital letter after `$` is a part of that type.
FORMS = {
    "B": r"""true; false; !$B; !!$B; $B && $B; $B || $B; $B || $B && $B; ($N < $N); ($N >= $N);
        ($S == $S); ($L != $L); ($N in $L); ($S < $S); has(m.a); has(m.z); ($S in m);
        $L.all(x, x > $N); $L.exists(x, $B); $L.exists_one(x, x == $N); $S.matches(r'^a\w');
        $S.contains($S); m.?z.hasValue(); (type($N) == int); (type($S) == list);
        m.exists(k, k == $S); ('10' < '9'); ('1' + '2' == '12')""",
    "N": """1; 2; 0x10; m.a; m.z; m['a']; m.`a`; (-$N); $N + $N; $N - $N * $N; ($N % $N);
        $N / $N; size($L); $L[1];
        ($B ? $N : $B ? $N : $N); cel.bind(y, $N, $B ? y : 0); math.greatest($N, $N);
        $L.last().orValue($N); $L.first().value(); $L[?2].or(m.?a).value(); $S.size(); int(2.5e0);
        m.?a.optMap(v, v + $N).value(); {'k': $N, ?'j': m.?z}.k; (1 // one\n);
        (timestamp('2026-01-02T03:00:00Z') + duration('1h')).getHours('Asia/Tokyo')""",
    "S": r"""'a'; "ab"; '''a'b'''; '\u00e9\n'; r'\d'; 'a\''; '//'; ($S + $S); $S.upperAscii();
        $S.reverse(); $S.split('a').join($S); '%d!'.format([$N]); string(b'a')""",
    "L": """[1, 2, 1]; [3,]; [$N, $N]; ($L + $L); $L.map(x, x * $N); $L.filter(x, x > $N);
        $L.sort(); $L.map(x, $B, -x); $L.distinct(); [$L, $L].flatten(); $L.slice(1, 2);
        $L.reverse(); lists.range(3); [?m.?a, ?m.?z]; $L.distinct().sortBy(x, -x)""",
}


def made_up(chance, kind, depth):
    forms = [each.strip() for each in FORMS[kind].split(";") if depth or "$" not in each]
    first, *rest = chance.choice(forms).split("$")
    return first + "".join(made_up(chance, each[0], depth - 1) + each[1:] for each in rest)


def test_the_walk_agrees_with_the_library():
    extensions = [ext_bindings.ExtBindings(), ext_lists.ExtLists(), ext_math.ExtMath()]
    extensions += [ext_optional.ExtOptional(), ext_strings.ExtStrings()]
    library = cel.NewEnv(variables={"m": cel.Type.MAP}, extensions=extensions)
    chance, data, errors = random.Random(7), {"m": {"a": 3, "ab": 4}}, 0
    for _ in range(600):
        source = made_up(chance, chance.choice("BNSL"), 3)
        theirs = library.compile(source).eval(data=data)
        try:
            ours = Evaluator().evaluate(parse(source), data)
        except Undecided:
            errors += 1
            assert theirs.type() == cel.Type.ERROR, source
        else:
            assert repr(ours) == repr(theirs.plain_value()), source
    assert 20 < errors < 300


NUMBERS = {"whole": 40, "fraction": 40.0, "text": "100", "price": "19.90"}
NUMBERS |= {"pin": "007", "odd": "1e3", "flag": "false"}


@pytest.mark.parametrize(
    "rule",
    [
        "59.98 - input.whole == 19.98 && 59.98 - input.fraction == 19.98",
        "sum([]) + 19.99 + 39.99 == 59.98 && [19.99, 39.99].sum() <= 59.98 && 0.3 - 0.1 == 0.2",
        "size([1]) * 1.5 == 1.5 && 1 == 1.0 && 3 * 19.99 == 59.97 && int(19.99 * 100) == 1999",
        "input.whole / 50 > 0.5 && 7 / 2 == 3 && 7 / 2 * 2 != 7 && 7 / 2 + 0.5 == 4",
        "-7 / 2 == -3 && -7 % 2 == -1 && 100.0 / 3.0 * 3.0 == 100 && math.ceil(7 / 2) == 4",
        "input.text == 100 && input.text > input.price && input.text - 1 == 99",
        "100 in [input.text] && 100 in {'100': 1} && math.round(input.whole) == 40",
        "[2, 1.5].sort() == [1.5, 2] && dyn(true) != 1 && input.whole == '40'",
        "input.pin != 7 && input.pin != '7' && input.odd != 1000 && input.text < '9'",
        "input.text + input.pin == '100007' && [input.price, input.text].sort()[0] == '100'",
        "'%s %s'.format([now, duration('1m')]) == '2026-12-31T00:00:00Z 60s'",
    ],
)
def test_numbers_mix_and_amounts_are_exact(rule):
    check(rule, (), True)
    assert verdict(rule, given=NUMBERS) is True


@pytest.mark.parametrize(
    "rule",
    [
        "input.odd <= input.price",
        "input.odd <= 50",
        "input.price + input.text <= input.price",
        "input.whole <= input.text + input.pin",
        "input.flag == false",
    ],
)
def test_text_that_may_mean_a_value_decides_nothing(rule):
    for each in (rule, f"!({rule})"):
        assert verdict(each, given=NUMBERS) not in (True, False)


@pytest.mark.parametrize(
    ("source", "on", "why"),
    [
        ("tool.matches('(?=a)')", "call", "no look-around"),
        ("tool.matches(pattern)", "call", "invalid regular expression"),
        ("duration('1d') > duration('1h')", "call", "a day is '24h'"),
        ("now.getHours('Mars/Base') > 9", "call", "Name a zone"),
        ("now > time('tomorrow')", "call", "not a date"),
        ("tool == 1", "call", "no matching overload"),
        ("now > 5", "call", "no matching overload"),
        ("input.a + 1", "call", "true or false"),
        ("reply == ''", "call", "undeclared reference to 'reply'"),
        ("amount > 1", "reply", "uses input, which a guard on a reply lacks"),
        ("earlier('a') == []", "failed", "can't use earlier"),
    ],
)
def test_a_mistake_is_refused_when_it_is_read(source, on, why):
    with pytest.raises(BadExpression, match=why):
        check(source, (("pattern", "'(' + 'a'"), ("amount", "input.amount")), True, on)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "wrong > 1",
            ["in `input.amuont`, the tool has no argument 'amuont'. Did you mean amount?"],
        ),
        (
            "'idd' in input",
            ["in `'idd' in input`, the tool has no argument 'idd'. Did you mean id?"],
        ),
        (
            "calls.exists(c, c.name in ['refnud', 'refund', 'pay'])",
            ["the app has no tool 'refnud'. Did you mean refund?"],
        ),
        ("latest(['refnud']).ok", ["the app has no tool 'refnud'. Did you mean refund?"]),
        (
            "latest('ref*', {'idd': 1})",
            ["in `latest('ref*', {'idd': 1})`, the tool has no argument 'idd'. Did you mean id?"],
        ),
        ("latest('refund', {'hold': input['id']}).items.all(input, input.price > 0)", []),
    ],
)
def test_names_are_checked_against_the_apps_tools(source, expected):
    let = (("wrong", "input.amuont"),)
    assert mistakes(source, let, Tools([tool("refund", "id", "amount")]), ["refund"]) == expected


def test_a_let_is_worked_out_once_for_all_guards(monkeypatch):
    asked = []
    monkeypatch.setattr(History, "latest", lambda *_: asked.append(1) or {"n": 1})
    shared = scope(let=(("order", "latest('get_order')"),))
    assert all(shared.holds(f"order.n < {n}") for n in range(2, 52)) and len(asked) == 1


def test_many_lets():
    let = tuple((f"n{n}", f"n{n - 1} + 1" if n else "1") for n in range(60))
    rule = " && ".join(f"n{n} == {n + 1}" for n in range(59, 19, -1))
    check(rule, let, True)
    assert verdict(rule, let=let) is True


def test_a_fact_is_not_copied_at_each_use():
    product = step("get_product", {f"variant {n}": {"price": n} for n in range(1000)})
    tracemalloc.start()
    found = verdict(
        "input.ids.map(id, latest('get_product')).size() == 1500",
        product,
        given={"ids": [1] * 1500},
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found is True and peak < 5e6


def test_work_is_bounded():
    rule = "input.ids.all(a, input.ids.all(b, input.ids == input.ids.reverse()))"
    assert verdict(rule, given={"ids": [1] * 1500}) == "error: it took over 500,000 steps"


ORDER = step("get_order", {"total": 40.5, "lines": [{"n": 1}, {"n": 7}, {"n": 2}]})
LET = (
    ("order", "latest('get_order')"),
    ("total", "order.total"),
    ("fits", "input.amount <= total"),
)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("tool == 'refund' && fits", {"total": "40.5", "fits": "false", "input.amount": "405"}),
        ("order.lines.all(line, line.n < 5)", {"line.n": "7"}),
        ("order.lines.exists(line, line.n > 9)", {"order.lines": '[{"n":1},{"n":7},{"n":2}]'}),
        (
            "has(order.paid) || !tool.endsWith('d')",
            {"has(order.paid)": "false", "tool": '"refund"'},
        ),
        ("input.amuont < order.total", {}),
    ],
)
def test_the_values_that_decided_a_stop(rule, expected):
    shown = dict(scope(ORDER, given={"amount": 405}, let=LET).explain(rule))
    assert shown.pop("order", "{").startswith("{") and shown == expected


def test_the_value_of_any_expression():
    seen = scope(ORDER, step("note", '{"cut'), let=LET)
    found = seen.value("[total - 0.6, now, duration('1h'), order.?paid, calls[1]]")
    assert found[:4] == [39.9, "2026-12-31T00:00:00+00:00", "3600s", None]
    assert found[4]["result"].startswith("(not known: the result of note can't be read")
