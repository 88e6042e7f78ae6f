from playwright.sync_api import expect

from rsqldb_engine.cluster.worker_pool import LocalWorkerProvider
from tests.server.console.actions import cells, press, run
from tests.server.serving import served, until

MARKUP = "<img src=x onerror=alert(1)>"


def test_results_are_exact_and_text_stays_text(api, page):
    page.goto(api.url)
    press(page, "Try an example")
    expect(cells(page).first).to_contain_text("face")
    exact = "CAST('12345678901234567890.10' AS DECIMAL(30, 2))"
    run(
        page,
        f"SELECT '{MARKUP}\u202e' AS `<b>`, 9007199254740993 AS `1`, {exact}, ARRAY[9007199254740993], NULLIF(1, 1)",
    )
    shown = [f"{MARKUP}\\u202e", "9007199254740993", "12345678901234567890.10", "[9007199254740993]", "NULL"]
    expect(cells(page)).to_have_text(shown)
    expect(page.locator("main img, main b")).to_have_count(0)

    run(page, "SELECT 1,\n  nope")
    expect(page.get_by_role("alert")).to_contain_text("editor:2:3")
    assert page.get_by_label("SQL").evaluate("area => area.selectionStart") == len("SELECT 1,\n  ")


def test_a_live_result_and_its_chart_follow_the_input_until_stopped(api, page):
    api.submit("CREATE TABLE votes (who STRING); INSERT INTO votes VALUES ('x'), ('y')")
    page.goto(api.url)
    run(page, "SELECT who, COUNT(*) AS n FROM votes GROUP BY who HAVING COUNT(*) < 3 EMIT CHANGES")
    expect(cells(page)).to_have_count(4)
    press(page, "Chart")
    api.produce("votes", {"who": "x"}, {"who": "y"}, {"who": "y"})
    expect(cells(page)).to_have_text(["x", "2"])
    expect(page.get_by_role("img", name="n by who").locator("title")).to_have_text(["x: 2"])
    page.keyboard.press("Escape")
    expect(page.get_by_role("status")).to_contain_text("Stopped")
    until(lambda: api.service.queries == 0)

    run(
        page,
        "SELECT * FROM (VALUES (TIMESTAMP '2025-01-01 10:00:00', 1), (TIMESTAMP '2025-01-01 11:00:00', 5)) t (a, n)",
    )
    expect(page.get_by_role("img", name="n by a")).to_contain_text("10:30:00")


def test_a_job_shows_its_topology_diagnosis_and_rejects(api, page):
    api.produce("t", {"n": 1}, {"n": MARKUP})
    page.goto(api.url)
    run(
        page, "CREATE TABLE t (n INT); SET 'pipeline.name' = 'a/b + c'; CREATE TABLE big AS SELECT n FROM t WHERE n > 9"
    )
    page.get_by_role("link", name="a/b + c").click()
    expect(page.locator(".node")).to_have_count(len(api.get("/jobs/a%2Fb%20%2B%20c")["nodes"]))
    expect(page.locator(".findings")).to_contain_text("n > 9")
    expect(page.locator(".node.flagged").last).to_contain_text("n > 9")
    api.produce("t", {"n": 10})
    expect(page.locator(".node.sink")).to_contain_text("1 in")
    press(page, "Stop")
    expect(page.locator(".heading .badge")).to_have_text("stopped")
    press(page, "Resume")
    expect(page.locator(".heading .badge")).to_have_text("running")

    page.get_by_role("link", name="See its rejects").click()
    expect(cells(page).last).to_have_text(f'{{"n": "{MARKUP}"}}')
    page.get_by_role("link", name="Jobs").click()
    page.get_by_role("region", name="Jobs").get_by_role("link", name="a/b + c").click()
    press(page, "Remove")
    press(page, "Remove job")
    expect(page.get_by_text("No jobs yet")).to_be_visible()


def test_messages_are_found_by_key_tag_id_and_time(api, page):
    api.produce("t", "one", key="k1", tag="red")
    api.produce("t", MARKUP, key="k2", tag="blue")
    page.goto(f"{api.url}/#/topics")
    page.get_by_role("link", name="t", exact=True).click()
    values = page.locator("tbody td:last-child")
    one, two = '"one"', f'"{MARKUP}"'
    expect(values).to_have_text([two, one])
    for label, wanted, found in [
        ("Key", "k1", [one]),
        ("Tag", "blue || green", [two]),
        ("Message ID", api.get("/topics/t/search", key="k1")[0]["id"], [one]),
        ("From (UTC)", "2020-01-01 00:00", [two, one]),
        ("Before (UTC)", "2020-01-01 00:00", []),
    ]:
        field = page.get_by_label(label, exact=True)
        field.fill(wanted)
        field.press("Enter")
        expect(values).to_have_text(found)
        field.clear()
    field.fill("noon")
    field.press("Enter")
    expect(page.locator("main .notice.bad")).to_contain_text("noon")


def test_it_asks_for_a_token_and_tells_when_the_server_is_gone(tmp_path, page):
    with served(tmp_path, '[users.ada]\ntoken = "sesame"\naccess = "read"') as api:
        page.goto(api.url)
        for token in ("wrong", "sesame"):
            expect(page.get_by_text("does not know that token")).to_be_visible(visible=token == "sesame")
            page.get_by_label("Token", exact=True).fill(token)
            page.keyboard.press("Enter")
        expect(page.get_by_text("No tables yet")).to_be_visible()
        run(page, "CREATE TABLE t (n INT)")
        expect(page.get_by_role("alert")).to_contain_text("may only read")
    page.get_by_role("link", name="Jobs").click()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")


def test_a_job_shows_its_workers(api, page, monkeypatch):
    monkeypatch.setattr("rsqldb_engine.cluster.rescale.provider_at", lambda address: LocalWorkerProvider())
    monkeypatch.setenv("RAY_ADDRESS", "unused:1")
    api.submit("CREATE TOPIC t WITH ('shards' = '3'); CREATE TABLE t (k INT); INSERT INTO t VALUES (1), (2)")
    api.submit("SET 'parallelism' = 2; CREATE TABLE o AS SELECT DISTINCT k FROM t")
    page.goto(f"{api.url}/#/jobs/o")
    expect(page.get_by_role("heading", name="Workers, with a skew of")).to_be_visible()
    expect(page.get_by_role("region", name="Workers").locator("td:nth-child(2)")).to_have_text(["t 0, t 2", "t 1"])
