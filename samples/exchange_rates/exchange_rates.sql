-- Prices each order in euros, at the rate that held when it was placed, whenever that rate arrives.

CREATE TABLE rates (
    currency STRING,
    in_euros DECIMAL(10, 4),
    since TIMESTAMP(3),
    WATERMARK FOR since AS since,
    PRIMARY KEY (currency) NOT ENFORCED
) WITH ('connector' = 'filesystem', 'path' = 'rates.jsonl');

CREATE TABLE orders (
    id BIGINT,
    amount DECIMAL(10, 2),
    currency STRING,
    placed TIMESTAMP(3),
    WATERMARK FOR placed AS placed - INTERVAL '1' MINUTE
) WITH ('connector' = 'filesystem', 'path' = 'orders.jsonl');

CREATE TABLE priced_orders (id BIGINT, euros DECIMAL(12, 2)) WITH ('connector' = 'print');

INSERT INTO priced_orders
SELECT o.id, ROUND(o.amount * r.in_euros, 2)
FROM orders o LEFT JOIN rates FOR SYSTEM_TIME AS OF o.placed AS r ON r.currency = o.currency;
