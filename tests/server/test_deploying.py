import pytest

from rsqldb.session.script import Script

TABLES = "CREATE TABLE web (id INT); CREATE TABLE app (id INT); CREATE TABLE sales (id INT);"


@pytest.fixture
def deploy(api, command, tmp_path):
    def submit(*options, folder="sql", **files):
        (tmp_path / folder).mkdir(exist_ok=True)
        for name, text in files.items():
            (tmp_path / folder / f"{name}.sql").write_text(text)
        return command("submit", folder, "--url", api.url, *options)

    return submit


def order(**files):
    return [statement.text.text for statement in Script("", parts=files).statements]


def test_definitions_go_before_their_uses_and_writers_before_readers():
    assert order(
        a="CREATE TABLE report AS WITH c AS (SELECT f(n) AS n FROM v) SELECT * FROM c",
        b="CREATE TABLE t (n INT); CREATE VIEW v AS SELECT * FROM T; CREATE TABLE u (n INT)",
        c="INSERT INTO t SELECT * FROM u",
        d="CREATE TOPIC u; CREATE FUNCTION f AS 'm.f'; INSERT INTO u VALUES (1)",
    ) == [
        "CREATE TABLE t (n INT)",
        "CREATE VIEW v AS SELECT * FROM T",
        "CREATE TOPIC u",
        "CREATE FUNCTION f AS 'm.f'",
        "CREATE TABLE u (n INT)",
        "INSERT INTO u VALUES (1)",
        "INSERT INTO t SELECT * FROM u",
        "CREATE TABLE report AS WITH c AS (SELECT f(n) AS n FROM v) SELECT * FROM c",
    ]


def test_jobs_in_a_cycle_still_follow_their_tables():
    jobs = {"a": "INSERT INTO web SELECT * FROM app", "b": "INSERT INTO app SELECT * FROM web"}
    assert order(**jobs, z=TABLES)[3:] == list(jobs.values())


def test_a_setting_holds_for_its_own_file(api, deploy):
    outcome = deploy(
        "--wait",
        a="SET 'pipeline.name' = 'named'; INSERT INTO sales SELECT * FROM app",
        b=f"{TABLES} INSERT INTO app SELECT * FROM web; INSERT INTO web VALUES (7)",
    )
    assert (outcome.status, outcome.out) == (0, "app\tnew\nnamed\tnew\n")
    assert api.query("SELECT * FROM sales") == [(7,)]


def test_an_error_names_its_file_and_nothing_is_deployed(api, deploy):
    outcome = deploy(a=TABLES, b="\nINSERT INTO sales SELECT * FROM nowhere")
    assert outcome.status == 1 and "sql/b.sql:2:" in outcome.err
    assert api.query("SHOW TABLES") == []
    assert "has no .sql files" in deploy("--prune", folder="empty").err


def test_a_dry_run_shows_the_plan_and_whether_it_would_be_refused(api, deploy):
    deploy("--wait", a=TABLES, b="INSERT INTO sales SELECT * FROM web; CREATE VIEW old AS SELECT * FROM web")
    api.produce("web", {"id": 1}, {"id": 2})
    assert len(api.query("SELECT * FROM sales")) == 2
    changed = "INSERT INTO sales SELECT id + 1 FROM web; CREATE VIEW fresh AS SELECT * FROM web"
    refused = deploy("--dry-run", b=changed)
    assert refused.status == 1 and "would be refused" in refused.err
    plan = deploy("--dry-run", "--set", "pipeline.on-change=afresh")
    assert plan.status == 0 and "view fresh is new" in plan.err
    assert plan.out.splitlines() == [
        "sales\tchanged\treads 2 messages, computes 2 rows of output again",
        "old\tleft over\tthis view stays until --prune",
    ]
    assert "would be dropped" in deploy("--dry-run", "--prune", "--set", "pipeline.on-change=keep").out
    assert api.query("SHOW VIEWS") == [("old",)]


def test_pruning_drops_what_only_this_deployment_had(api, deploy):
    extras = """CREATE TABLE shared (id INT); CREATE VIEW v AS SELECT * FROM web; CREATE TABLE copy AS SELECT * FROM v;
        CREATE MATERIALIZED VIEW m AS SELECT COUNT(*) AS n FROM copy; INSERT INTO sales SELECT * FROM web"""
    assert deploy("--wait", a=TABLES, b=extras).status == 0
    assert deploy("--wait", folder="other", a="CREATE TABLE shared (id INT); CREATE TABLE own (id INT)").status == 0
    api.produce("web", {"id": 1})
    assert api.query("SELECT * FROM sales") == [(1,)]
    left_over = [line.split("\t")[0] for line in deploy(b="").out.splitlines()]
    assert left_over == ["copy", "sales", "m", "copy", "v"]
    pruned = deploy("--prune", "--wait")
    assert pruned.status == 0, pruned.err
    assert [row[0] for row in api.query("SHOW TABLES")] == ["app", "own", "sales", "shared", "web"]
    assert api.query("SHOW JOBS") == [] and api.query("SELECT * FROM sales") == [(1,)]
    api.submit("CREATE TABLE copy (id INT)")
    assert deploy("--dry-run").out == ""


def test_a_view_that_the_old_definitions_need_is_pruned_after_they_change(api, deploy):
    deploy(a=f"{TABLES} CREATE VIEW under AS SELECT * FROM web; CREATE VIEW top AS SELECT * FROM under")
    assert deploy("--prune", a=f"{TABLES} CREATE OR REPLACE VIEW top AS SELECT * FROM app").status == 0
    assert api.query("SHOW VIEWS") == [("top",)]


@pytest.mark.parametrize("ending", ["", "; SHOW JOBS"])
@pytest.mark.parametrize(
    ("setting", "told"), [("on-error=fail", "on-error"), ("pipeline.name=j", "rejected all its input")]
)
def test_waiting_fails_for_a_job_that_gets_nowhere(api, deploy, setting, told, ending):
    api.produce("web", {"id": "one"}, {"id": "two"})
    outcome = deploy("--wait", "--set", setting, a=f"{TABLES} INSERT INTO sales SELECT * FROM web{ending}")
    assert outcome.status == 1 and told in outcome.err


def test_a_dry_run_lists_the_dependants_that_would_be_rebuilt(api, deploy):
    view = "CREATE OR REPLACE VIEW good AS SELECT * FROM web WHERE id > {}"
    deploy("--wait", a="CREATE MATERIALIZED VIEW total AS SELECT SUM(id) AS s FROM good", b=view.format(0), c=TABLES)
    api.produce("web", {"id": 1}, {"id": 2})
    assert api.query("SELECT * FROM total") == [(3,)]
    assert deploy("--dry-run").out == "total\tunchanged\n"
    plan = deploy("--dry-run", b=view.format(1))
    assert plan.status == 0 and "view good is changed" in plan.err
    assert plan.out.startswith("total\trebuilt\treads 2 messages, computes ")
    assert deploy("--wait", "--prune").status == 0
    assert api.query("SELECT * FROM total") == [(2,)]


def test_taking_out_one_of_two_jobs_into_a_table_prunes_that_one(api, deploy):
    both = [f"INSERT INTO sales SELECT * FROM {source};" for source in ("web", "app")]
    deploy("--wait", a="".join(both), b=TABLES)
    assert deploy("--wait", "--prune", a=both[1]).out == "sales-2\tunchanged\n"
    api.produce("web", {"id": 1})
    api.produce("app", {"id": 2})
    assert api.query("SELECT * FROM sales") == [(2,)]
