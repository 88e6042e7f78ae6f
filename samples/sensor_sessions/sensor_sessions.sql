-- Sums up each spell in which a sensor sends, and raises an alert once it has been silent for five minutes.

CREATE TABLE readings (sensor STRING, celsius DOUBLE, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '10' SECOND)
-- Should every sensor fall silent, no reading moves the watermark any more. The clock then takes over.
WITH ('watermark.quiet-timeout' = '1 min');

CREATE TABLE sessions AS
SELECT sensor, window_start AS began, MAX(ts) AS last_heard, COUNT(*) AS readings, AVG(celsius) AS mean_celsius
FROM TABLE(SESSION(TABLE readings PARTITION BY sensor, DESCRIPTOR(ts), INTERVAL '5' MINUTE))
GROUP BY sensor, window_start, window_end;

CREATE TABLE alerts AS
SELECT sensor, 'silent since ' || DATE_FORMAT(last_heard, 'HH:mm') AS alert FROM sessions;
