-- Both tables share one slot, so each transaction of the shop is seen whole.
CREATE TABLE products (id INT PRIMARY KEY NOT ENFORCED, name STRING, price DECIMAL(8, 2)) WITH (
  'connector' = 'postgres-cdc', 'hostname' = '127.0.0.1', 'port' = '${port}', 'database-name' = '${database}',
  'username' = '${user}', 'password' = '${env:SHOP_PASSWORD}', 'slot.name' = 'shop', 'table-name' = 'products'
);

CREATE TABLE orders (
  id INT PRIMARY KEY NOT ENFORCED, product_id INT, quantity INT, is_paid BOOLEAN, placed_at TIMESTAMP_LTZ(6)
) WITH (
  'connector' = 'postgres-cdc', 'hostname' = '127.0.0.1', 'port' = '${port}', 'database-name' = '${database}',
  'username' = '${user}', 'password' = '${env:SHOP_PASSWORD}', 'slot.name' = 'shop', 'table-name' = 'orders'
);

-- RSQLDB creates this table in PostgreSQL, for a dashboard to read.
CREATE TABLE revenue (product STRING PRIMARY KEY NOT ENFORCED, revenue DECIMAL(14, 2)) WITH (
  'connector' = 'jdbc', 'url' = 'jdbc:postgresql://127.0.0.1:${port}/${database}',
  'username' = '${user}', 'password' = '${env:SHOP_PASSWORD}', 'table-name' = 'revenue'
);

CREATE TABLE unpaid (order_id INT PRIMARY KEY NOT ENFORCED, placed_at TIMESTAMP_LTZ(6)) WITH (
  'connector' = 'webhook', 'url' = '${webhook}'
);

INSERT INTO revenue
SELECT p.name, SUM(o.quantity * p.price) FROM orders o JOIN products p ON p.id = o.product_id
WHERE o.is_paid GROUP BY p.name;

-- An order enters this result by the clock, and leaves it when it is paid.
INSERT INTO unpaid
SELECT id, placed_at FROM orders WHERE NOT is_paid AND placed_at < NOW() - INTERVAL '3' SECOND;
