-- p0: three or more rising bids on an auction, and then a lower one
SELECT * FROM bid MATCH_RECOGNIZE (
    PARTITION BY auction ORDER BY `dateTime`
    MEASURES FIRST(UP.price) AS low, LAST(UP.price) AS high, DOWN.bidder AS bidder
    AFTER MATCH SKIP PAST LAST ROW
    PATTERN (UP{3,} DOWN) WITHIN INTERVAL '10' SECOND
    DEFINE UP AS LAST(UP.price, 1) IS NULL OR UP.price > LAST(UP.price, 1), DOWN AS DOWN.price < LAST(UP.price)
);

-- p1: a bidder's run of bids with a low mean, and then a high bid
SELECT * FROM bid MATCH_RECOGNIZE (
    PARTITION BY bidder ORDER BY `dateTime`
    MEASURES COUNT(CHEAP.price) AS bids, SUM(CHEAP.price) AS total, DEAR.price AS price
    AFTER MATCH SKIP PAST LAST ROW
    PATTERN (CHEAP+ DEAR) WITHIN INTERVAL '10' SECOND
    DEFINE CHEAP AS SUM(CHEAP.price) < 500000 * COUNT(CHEAP.price), DEAR AS DEAR.price > 10 * MAX(CHEAP.price)
);
