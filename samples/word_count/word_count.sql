-- How often each word is said, minute by minute.

CREATE TABLE sentences (sentence STRING, ts TIMESTAMP(3), WATERMARK FOR ts AS ts);

CREATE TABLE word_counts AS
SELECT TUMBLE_START(ts, INTERVAL '1' MINUTE) AS window_start, word, COUNT(*) AS times
FROM sentences CROSS JOIN UNNEST(SPLIT(LOWER(sentence), ' ')) AS words (word)
WHERE word <> ''
GROUP BY word, TUMBLE(ts, INTERVAL '1' MINUTE);
