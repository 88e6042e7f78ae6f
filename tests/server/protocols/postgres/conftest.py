import psycopg
import pytest

from tests.server.protocols.serving import wired

SHOP = """
CREATE TABLE orders (id bigint PRIMARY KEY, customer text NOT NULL, amount numeric(10, 2), ts timestamptz)
    COMMENT 'What was bought';
CREATE MATERIALIZED VIEW totals AS SELECT customer, SUM(amount) AS total, COUNT(*) AS n FROM orders GROUP BY customer;
CREATE INDEX by_total ON totals (total);
CREATE INDEX by_customer ON orders (customer);
CREATE VIEW large AS SELECT id FROM orders WHERE amount > 10;
INSERT INTO orders VALUES
    (1, 'ann', 5.50, '2026-01-02 03:04:05+00'), (2, 'ann', 20, '2026-01-02 03:09:00+00'), (3, 'Bob', 1, NULL);
"""


@pytest.fixture(scope="package")
def port(tmp_path_factory):
    with wired(tmp_path_factory.mktemp("postgres"), "postgres") as api:
        with psycopg.connect(url_of(api.ports["postgres"]), autocommit=True) as connection:
            connection.execute(SHOP)
        yield api.ports["postgres"]


@pytest.fixture
def url(port):
    return url_of(port)


@pytest.fixture
def db(url):
    with psycopg.connect(url, autocommit=True) as connection:
        yield connection


def url_of(port):
    return f"postgresql://anybody@127.0.0.1:{port}/anything"
