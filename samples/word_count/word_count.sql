-- How often each word is said, minute by minute.

CREATE TABLE sentences (text STRING, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '5' SECOND);

CREATE TABLE word_counts AS
SELECT TUMBLE_START(ts, INTERVAL '1' MINUTE) AS window_start, word, COUNT(*) AS times
FROM sentences CROSS JOIN UNNEST(REGEXP_EXTRACT_ALL(LOWER(text), '\w+', 0)) AS words (word)
GROUP BY word, TUMBLE(ts, INTERVAL '1' MINUTE);
