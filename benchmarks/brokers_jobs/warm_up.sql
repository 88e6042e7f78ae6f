CREATE TABLE made_up (n BIGINT) WITH ('connector' = 'datagen', 'number-of-rows' = '200000', 'rows-per-second' = '1000000');
CREATE TABLE warm (n BIGINT);
CREATE TABLE warmer (n BIGINT);
INSERT INTO warm SELECT * FROM made_up;
INSERT INTO warmer SELECT * FROM warm;
