CREATE TABLE timed_visits (visitor STRING, `at` TIMESTAMP(3), WATERMARK FOR `at` AS `at`) WITH ('topic' = 'visits');
CREATE TABLE count_ours (visitor STRING, n BIGINT);
INSERT INTO count_ours
SELECT visitor, COUNT(*)
FROM TABLE(TUMBLE(TABLE timed_visits, DESCRIPTOR(`at`), INTERVAL '1' MINUTE))
GROUP BY visitor, window_start, window_end;
