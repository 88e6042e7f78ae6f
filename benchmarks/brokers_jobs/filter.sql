CREATE TABLE visits (visitor STRING, page INT, `at` BIGINT);
CREATE TABLE filter_ours LIKE visits;
INSERT INTO filter_ours SELECT * FROM visits WHERE page = 9;
