SET 'checkpoint.interval' = '1 h';

CREATE TOPIC posts WITH ('shards' = '2');
CREATE TABLE posts (id INT, author STRING, tags ARRAY<STRING>) WITH ('topic' = 'posts', 'format' = 'json');
CREATE TABLE padding (n INT);
CREATE FUNCTION shout AS 'tests.compatibility.server_functions.shout';

CREATE TABLE shouts AS SELECT id, shout(author) AS loud FROM posts;
CREATE TABLE tagged AS SELECT id, tag FROM posts CROSS JOIN UNNEST(tags) AS t (tag);
CREATE TABLE words AS SELECT author AS word FROM posts UNION SELECT tags[1] FROM posts;
CREATE TABLE towns AS SELECT id, town
FROM posts JOIN (VALUES ('ann', 'Oslo'), ('bob', 'Rome')) AS homes (name, town) ON author = name;
CREATE MATERIALIZED VIEW latest AS SELECT author, MAX(id) AS id FROM posts GROUP BY author;

SET 'parallelism' = 2;
CREATE TABLE on_workers AS SELECT author, COUNT(*) AS n, SUM(id) AS total FROM posts GROUP BY author;
