"""`outcomes`, on help desks' exports."""

import json

import pytest

from tests.log.sample import append, turn


@pytest.fixture
def imported(tmp_path, command):
    def imported(text, *flags):
        append(tmp_path, *[turn(f"t{n}", conversation=str(n)) for n in (1, 2, 3)])
        (file := tmp_path / "desk").write_text(text if type(text) is str else json.dumps(text))
        command("outcomes", file, *flags)
        lines = map(json.loads, (tmp_path / "thoughts.jsonl").read_text().splitlines()[3:])
        return [(line["conversation"], line["success"], line["reason"]) for line in lines]

    return imported


TICKETS = [
    {"id": 1, "satisfaction_rating": {"id": 3, "score": "good"}},
    {"id": 2, "satisfaction_rating": {"id": 1, "score": "bad", "comment": "late"}},
    {"id": 3, "satisfaction_rating": {"score": "unoffered"}},
    {"id": 3, "satisfaction_rating": None},
]
RATINGS = [
    {"id": 3, "ticket_id": 1, "score": "good_without_comment", "reason": None},
    {"id": 1, "ticket_id": 2, "score": "bad_with_comment", "reason": None, "comment": "late"},
    {"id": 2, "ticket_id": 3, "score": "offered"},
]
ZENDESK = {
    "tickets": {"tickets": TICKETS, "next_page": None},
    "ticket lines": "\n".join(json.dumps({"ticket": each}) for each in TICKETS),
    "ratings": {"satisfaction_ratings": RATINGS, "count": 3},
    "rating lines": "\n".join(json.dumps({"satisfaction_rating": each}) for each in RATINGS),
    "export": "Id,Requester id,Satisfaction Score,Comment\n1,3,Good,\n2,1,Bad,late\n"
    "3,2,Not Offered,",
    "a report": "Ticket ID;Ticket satisfaction rating;Ticket satisfaction comment\n1;Good; \n"
    "2;Bad;late\n3;Offered; ",
}


@pytest.mark.parametrize("export", ZENDESK.values(), ids=ZENDESK)
def test_zendesks_forms(imported, export):
    assert imported(export) == [("1", True, None), ("2", False, "late")]


@pytest.mark.parametrize(
    ("cells", "good"),
    [
        (["5.000", "1", "n/a"], "4,5"),
        (["LOVE IT", "meh", "-"], "love it"),
        ([":)", ":(", ""], ":)"),
        (["★★", "★", ""], "★★"),
    ],
)
def test_flags_name_any_other_column_and_its_good_values(imported, cells, good):
    text = "ticket,success,My Stars\n" + "".join(f"{n},no,{c}\n" for n, c in enumerate(cells, 1))
    found = imported(text, "--column", "my stars", "--good", good)
    assert found == [("1", True, None), ("2", False, None)]


@pytest.mark.parametrize("written", ["1000.0", "1.000", "1,000", "1 000", "１０００"])
def test_a_spreadsheets_spelling_of_a_number_finds_its_ticket(tmp_path, command, written):
    append(tmp_path, turn("a", conversation="1"), turn("b", conversation="1000"))
    (file := tmp_path / "desk").write_text(f"ticket;success\n{written};yes\n")
    command("outcomes", file)
    last = (tmp_path / "thoughts.jsonl").read_text().splitlines()[-1]
    assert json.loads(last)["conversation"] == "1000"


def test_one_star_is_never_taken_for_yes(tmp_path, command):
    (file := tmp_path / "desk").write_text("ticket,stars\ntrip,1\n")
    assert "the scale is unknown" in command("outcomes", file, "--column", "stars", status=2)


@pytest.mark.parametrize(("cells", "good"), [("1 5", "4-5"), ("1-star 5-stars", "4,5")])
def test_good_values_of_another_form_record_nothing(tmp_path, command, cells, good):
    append(tmp_path, turn())
    (file := tmp_path / "desk").write_text("\ntrip,".join(["ticket,rating", *cells.split()]))
    assert "no rating is written like" in command("outcomes", file, "--good", good, status=2)
    assert "outcome" not in (tmp_path / "thoughts.jsonl").read_text()


def test_good_values_are_for_the_rating_beside_a_yes_or_no(imported):
    found = imported("ticket,resolved,rating\n1,1,5\n2,1,2\n", "--good", "4,5")
    assert found == [("1", True, None), ("2", False, None)]


def test_it_says_which_values_it_took_as_bad(tmp_path, command):
    append(tmp_path, turn())
    (file := tmp_path / "desk").write_text("ticket,rating\ntrip,2\ntrip,5 stars\n")
    assert "Taken as bad: 2, 5 stars." in command("outcomes", file, "--good", "5")


@pytest.mark.parametrize(
    "text",
    [
        "conversation,success,reason\n007,true,\n1042,false,late\ngone,true,\nopen,,\n",
        "\ufeffTicket ID;Satisfaction;Comment\r\n007;Good;\r\n1042.0;BAD;late\r\ngone;good;\r\n"
        "open;Unoffered;\r\n",
        '\n{"conversation": "007", "success": 1}\n'
        '{"conversation": 1042, "success": false, "reason": "late"}\n'
        '{"conversation": "gone", "success": true}\n{"conversation": "open", "success": null}',
    ],
)
def test_an_import_says_which_rows_matched_nothing(tmp_path, command, text):
    append(tmp_path, *[turn(conversation=name) for name in ("007", "1042", "open")])
    (file := tmp_path / "desk").write_bytes(text.encode())
    assert command("outcomes", file).splitlines() == [
        f"{file}, line 4: 'gone' matches no conversation.",
        "Recorded 2 outcomes: 1 good, 1 bad.",
        "Skipped 1 row with no rating.",
        "1 row matched nothing.",
    ]
    lines = map(json.loads, (tmp_path / "thoughts.jsonl").read_text().splitlines()[3:])
    assert [(line["conversation"], line["success"], line["reason"]) for line in lines] == [
        ("007", True, None),
        ("1042", False, "late"),
    ]


@pytest.mark.parametrize(
    ("text", "status", "cause"),
    [
        ("conversation,success\ntrip,yes\ntrip,4\n", 2, "line 3: success is '4'"),
        ("name,stars\ntrip,4\n", 2, "no header row with conversation and success"),
        ("ticket,satisfaction\ntrip,1\n", 2, "'1', and the scale is unknown. For a rating"),
        ("ticket,stars\ntrip,1\n", 2, "--column stars --good 4,5"),
        ("ticket,rating\ntrip,★\n", 2, "--column stars --good 4,5"),
        ('{"conversation": "trip"}', 2, "line 1: a field is missing"),
        ("[1]", 2, "no header row"),
        ("", 2, "holds no outcomes"),
        ("conversation,success\nother,yes\n", 1, "1 row matched nothing"),
        ('{"conversation": "\\ud83d", "success": true}', 1, "1 row matched nothing"),
    ],
)
def test_a_bad_file_records_nothing(tmp_path, command, text, status, cause):
    append(tmp_path, turn())
    (file := tmp_path / "desk").write_text(text)
    assert cause in command("outcomes", file, status=status)
    assert "outcome" not in (tmp_path / "thoughts.jsonl").read_text()


def test_an_import_takes_a_name_as_written_first_and_says_where_it_looked(tmp_path, command):
    append(tmp_path, *[turn(conversation=name) for name in ("2", "2.0")])
    (file := tmp_path / "desk").write_text("conversation,success\n2.0,yes\n")
    assert "on the route shop." in command("outcomes", file, "--route", "shop", status=1)
    command("outcomes", file)
    last = (tmp_path / "thoughts.jsonl").read_text().splitlines()[-1]
    assert json.loads(last)["conversation"] == "2.0"
