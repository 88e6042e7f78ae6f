"""The console under an impatient user, a changing database and a server that comes and goes."""

import json
import signal

from playwright.sync_api import expect

from tests.server.console.actions import button, cells, press, run
from tests.server.serving import Process, served, until

SLOW = "CREATE TABLE slow (n INT) WITH ('connector' = 'datagen', 'rows-per-second' = '1', 'number-of-rows' = '999')"


def second_click(control):
    """That of a double-click. On a busy machine, a browser would take two real clicks for two single ones."""
    control.dispatch_event("click", {"detail": 2})


def status(page):
    return page.locator(".toolbar .status")


def test_stopping_skips_the_rest_and_says_so(api, page):
    api.submit(f"{SLOW}; CREATE TABLE t (n INT)")
    page.goto(api.url)
    run(page, "SELECT SUM(n) FROM slow; INSERT INTO t VALUES (1); DROP TABLE t")
    expect(page.get_by_text("Waiting for rows")).to_be_visible()
    page.get_by_role("heading", name="Tables", exact=True).click()
    page.keyboard.press("Escape")
    expect(status(page)).to_contain_text("Stopped")
    expect(page.get_by_text("was stopped before it gave a row")).to_be_visible()
    until(lambda: api.service.queries == 0)
    assert api.query("SELECT * FROM t") == []

    api.produce("t", "no object")
    run(page, "SELECT * FROM t")
    expect(page.get_by_text("failed before it gave a row")).to_be_visible()


def test_only_what_was_meant_runs_and_only_once(api, page):
    api.submit("CREATE TABLE t (n INT); CREATE TABLE copy AS SELECT * FROM t")
    page.goto(api.url)
    area, first = page.get_by_label("SQL"), "INSERT INTO t VALUES (1), (2);\n"
    area.fill(first)
    press(page, "Run")
    second_click(button(page, "Run"))
    expect(page.get_by_text("inserted 2 rows into t")).to_be_visible()
    area.fill(f"{first}SELECT SUM(nn) FROM t;\nSELECT ';', 7")
    area.evaluate("(area, at) => area.setSelectionRange(at, at + 22)", len(first))
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("editor:2:12")
    page.keyboard.press("Delete")
    page.keyboard.press("Control+Enter")
    expect(cells(page)).to_have_text(["3"])
    page.keyboard.press("Control+End")
    page.keyboard.press("Control+Shift+Enter")
    expect(cells(page)).to_have_text([";", "7"])
    assert api.query("SELECT COUNT(*) FROM t") == [(2,)]

    area.fill("SELECT * FROM co")
    expect(page.get_by_role("listbox").get_by_role("option").first).to_have_text("copy")
    page.keyboard.press("Tab")
    expect(area).to_have_value("SELECT * FROM copy")

    page.goto(f"{api.url}/#/jobs/copy")
    press(page, "Stop")
    expect(page.locator(".heading .badge")).to_have_text("stopped")
    second_click(button(page, "Resume"))
    assert api.get("/jobs/copy")["status"] == "stopped"
    api.call("DELETE", "/jobs/copy", 204)
    expect(page.get_by_role("alert")).to_contain_text("there is no job copy")
    expect(page.locator(".heading .badge")).to_have_count(0)


def test_live_results_are_sorted_whole_and_current(api, page):
    api.submit("CREATE TABLE t (k STRING, n BIGINT)")
    page.goto(api.url)
    run(page, "SELECT k FROM t GROUP BY k ORDER BY SUM(n) DESC LIMIT 3 EMIT CHANGES")
    expect(page.get_by_text("nothing has been written")).to_be_visible()
    api.produce("t", *({"k": f"k{n}", "n": n} for n in range(12_000)))
    expect(cells(page)).to_have_text(["k11999", "k11998", "k11997"])
    api.produce("t", {"k": "k11997", "n": 2**60}, {"k": "k5", "n": 2**60 + 11993}, {"n": "x"})
    expect(cells(page)).to_have_text(["k5", "k11997", "k11999"])
    api.produce("t", {"n": "y"})
    expect(page.locator("main .notice")).to_contain_text(["has rejected 2 rows"])
    expect(page.locator("main .notice")).to_have_count(1)

    run(page, "SELECT k, SUM(n) AS n FROM t GROUP BY k EMIT CHANGES")
    expect(page.locator(".summary")).to_contain_text("12,000 rows")
    press(page, "Chart")
    api.produce("t", {"k": "new", "n": 2**62})
    expect(page.get_by_role("img", name="n by k").locator("text").first).to_have_text("new")


def test_labels_differ_and_values_keep_their_order(api, page):
    page.goto(api.url)
    url = "https://example.com/a/long/path/{}/with/the/same/long/end"
    for rows, labels in [
        ("('a', 'x', 2), ('a', 'y', 1)", ["a, x", "a, y"]),
        (f"('{url.format(1)}', 2), ('{url.format(2)}', 1)", ["…ath/1/with/the/sam…", "…ath/2/with/the/sam…"]),
        ("(20250101, 1), (20250102, 2), (20250103, 1)", ["20250101", "20250102", "20250103"]),
    ]:
        run(page, f"SELECT * FROM (VALUES {rows})")
        if labels[0] == "a, x":
            press(page, "Chart")
        expect(page.locator(".chart text")).to_contain_text(labels)
    run(page, "SELECT MAP[9, 'a', 1, 'b'] AS m, ARRAY['אב', 'גד'] AS a, '=1+1' AS f, -1.50 AS d")
    expect(cells(page).first).to_have_text('{"9":"a","1":"b"}')
    one, other = (cells(page).nth(1).locator("bdi").nth(at).bounding_box()["x"] for at in (0, 1))
    assert one < other
    page.evaluate(
        "() => { const make = URL.createObjectURL; URL.createObjectURL = (blob) => make(window.saved = blob) }"
    )
    page.evaluate("() => { HTMLAnchorElement.prototype.click = () => {} }")
    press(page, "Download as CSV")
    assert page.evaluate("saved.text()").endswith(',"\'=1+1",-1.50\r\n')
    press(page, "Download as JSONL")
    assert json.loads(page.evaluate("saved.text()")) == {
        "m": {"9": "a", "1": "b"},
        "a": ["אב", "גד"],
        "f": "=1+1",
        "d": -1.5,
    }


def test_a_seventh_tab_runs_a_live_query(api, page):
    api.submit("CREATE TABLE t (n INT); INSERT INTO t VALUES (1)")
    for tab in [page, *(page.context.new_page() for _ in range(6))]:
        tab.goto(api.url)
        run(tab, "SELECT * FROM t EMIT CHANGES")
        expect(cells(tab)).to_have_text(["1"])
    assert api.service.queries >= 7


def test_a_search_takes_all_its_conditions_and_outlasts_a_reload(api, page):
    api.produce("t", "one", key="k1")
    page.goto(f"{api.url}/#/topics/t")
    page.get_by_label("Message ID").fill(api.get("/topics/t/search")[0]["id"])
    page.get_by_label("Key", exact=True).fill("k2")
    press(page, "Search")
    expect(page.get_by_text("No message matches")).to_be_visible()
    page.reload()
    expect(page.get_by_label("Key", exact=True)).to_have_value("k2")
    expect(page.get_by_text("No message matches")).to_be_visible()
    page.get_by_label("From (UTC)").fill("2028")
    press(page, "Search")
    expect(page.get_by_text("2028 is no whole time")).to_be_visible()


def test_the_page_follows_a_server_that_freezes_or_ends(tmp_path, page):
    with Process(tmp_path) as api:
        api.submit("CREATE TABLE t (n INT); CREATE TABLE o AS SELECT * FROM t")
        page.goto(api.url)
        run(page, "SELECT * FROM t EMIT CHANGES")
        badge = page.locator(".result .badge")
        expect(badge).to_have_text("live")
        api.process.send_signal(signal.SIGSTOP)
        try:
            expect(badge).to_contain_text("no answer")
        finally:
            api.process.send_signal(signal.SIGCONT)
        expect(badge).to_have_text("live")
        page.goto(f"{api.url}/#/jobs/o")
        expect(page.locator(".heading .badge")).to_have_text("running")
    expect(page.locator(".heading .badge")).to_have_text("unknown")
    press(page, "Stop")
    expect(page.get_by_role("alert")).to_have_count(2)
    with Process(tmp_path, "--port", api.url.rstrip("/").rpartition(":")[2]):
        expect(page.locator(".heading .badge")).to_have_text("running")
        expect(page.get_by_role("alert")).to_have_count(0)


def test_a_pipeline_is_mended_from_its_graph(api, page):
    name = "j" * 114
    api.produce("t", {"n": 1}, {"n": 0})
    api.submit(
        "CREATE TABLE t (n INT); CREATE MATERIALIZED VIEW v AS SELECT n FROM t; CREATE TABLE o (n INT);"
        f"SET 'pipeline.name' = '{name}'; INSERT INTO o SELECT n FROM t WHERE 1 / n > 9"
    )
    page.goto(f"{api.url}/#/jobs")
    expect(page.get_by_role("link", name=name)).to_be_visible()
    assert page.get_by_role("region", name="Jobs").evaluate("list => list.scrollWidth <= list.clientWidth")
    page.get_by_role("link", name="Pipeline").click()
    expect(page.locator(".node")).to_have_count(5)
    expect(page.locator(".node.flagged")).to_contain_text("Rows stop here")
    page.locator(".node.flagged a").click(position={"x": 5, "y": 5})
    button(page, "Open the job's SQL in the editor").first.click()
    area = page.get_by_label("SQL", exact=True)
    expect(area).to_be_focused()
    assert area.input_value().startswith("SET 'pipeline.on-change'")
    run(page, area.input_value().replace("afresh", "keep").replace("1 / n > 9", "n < 9"))
    expect(page.get_by_text("has been changed")).to_be_visible()
    page.goto(f"{api.url}/#/rejects/{name}")
    expect(cells(page).last).to_have_text('{"n": 0}')
    press(page, "Replay rejects")
    press(page, "Replay")
    until(lambda: (0,) in api.query("SELECT * FROM o"))


def test_the_first_screen_leads_to_a_file_or_a_topic(api, page):
    api.produce("web.clicks", {"page": "home"})
    page.goto(api.url)
    press(page, "web.clicks")
    expect(cells(page)).to_have_text(["home"])
    page.reload()
    file = {"name": "my orders.csv", "mimeType": "text/csv", "buffer": b"${x}`,n\na,1\nb,2\n"}
    page.get_by_label("File").set_input_files(file)
    expect(cells(page)).to_have_text(["a", "1", "b", "2"])
    assert api.query("SELECT SUM(n) FROM my_orders") == [(3,)]
    assert "already" in api.post("/tables/my_orders", "n\n1\n", 409, ending="csv")["error"]["message"]


def test_a_reader_is_offered_no_changes(tmp_path, page):
    with served(tmp_path) as api:
        api.submit("CREATE TABLE t (n INT); CREATE TABLE o AS SELECT * FROM t")
    with served(tmp_path, '[users.ada]\ntoken = "sesame"\naccess = "read"') as api:
        page.goto(api.url)
        page.get_by_label("Token", exact=True).fill("sesame")
        page.keyboard.press("Enter")
        page.get_by_role("link", name="Jobs").click()
        page.get_by_role("link", name="o", exact=True).click()
        expect(page.locator(".heading .badge")).to_have_text("running")
        expect(page.locator(".heading button")).to_have_count(0)
        page.get_by_role("link", name="Query").click()
        expect(page.get_by_text("Results appear here")).to_be_visible()
