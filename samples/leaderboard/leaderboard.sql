-- Keeps the three best players, over the changes to a database's table of games as Debezium sends them.

CREATE TABLE games (id BIGINT, player STRING, points INT) WITH ('format' = 'debezium-json');

CREATE TABLE leaderboard (place BIGINT, player STRING, points BIGINT, PRIMARY KEY (place) NOT ENFORCED);

INSERT INTO leaderboard
SELECT ROW_NUMBER() OVER (ORDER BY SUM(points) DESC, player) AS place, player, SUM(points)
FROM games GROUP BY player
QUALIFY place <= 3;
