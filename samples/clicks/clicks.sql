-- Clicks on each page, minute by minute.
--   rsqldb run clicks.sql --var file=clicks.jsonl --var format=json
--   rsqldb run clicks.sql --var file=clicks.csv --var format=csv
CREATE TABLE clicks (
    visitor STRING,
    page STRING,
    seconds DOUBLE,
    clicked_at TIMESTAMP(3),
    WATERMARK FOR clicked_at AS clicked_at - INTERVAL '10' SECOND
) WITH ('connector' = 'filesystem', 'path' = '${file}', 'format' = '${format}');

SELECT window_start, page, COUNT(*) AS clicks, COUNT(DISTINCT visitor) AS visitors, SUM(seconds) AS seconds
FROM TABLE(TUMBLE(TABLE clicks, DESCRIPTOR(clicked_at), INTERVAL '1' MINUTE))
GROUP BY window_start, window_end, page
ORDER BY window_start, page;
