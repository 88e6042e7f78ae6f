-- The shop's own tables, in PostgreSQL.
CREATE TABLE products (id int PRIMARY KEY, name text NOT NULL, price numeric(8, 2) NOT NULL);
CREATE TABLE orders (
    id serial PRIMARY KEY,
    product_id int NOT NULL REFERENCES products,
    quantity int NOT NULL,
    is_paid boolean NOT NULL DEFAULT false,
    placed_at timestamptz NOT NULL DEFAULT now()
);
INSERT INTO products VALUES (1, 'kettle', 25), (2, 'teapot', 18.50), (3, 'cup', 4);
