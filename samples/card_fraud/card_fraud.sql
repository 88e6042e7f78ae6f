-- Raises an alert when a card pays three times within ten minutes, in places more than 100 km apart.

CREATE FUNCTION spread_km AS 'geography.Spread';

CREATE TABLE payments (
    card STRING,
    amount DECIMAL(10, 2),
    latitude DOUBLE,
    longitude DOUBLE,
    paid TIMESTAMP(3),
    WATERMARK FOR paid AS paid - INTERVAL '30' SECOND
);

CREATE TABLE alerts AS
SELECT card, window_end, COUNT(*) AS payments, SUM(amount) AS total, spread_km(latitude, longitude) AS km
FROM TABLE(HOP(TABLE payments, DESCRIPTOR(paid), INTERVAL '5' MINUTE, INTERVAL '10' MINUTE))
GROUP BY card, window_start, window_end
HAVING COUNT(*) >= 3 AND spread_km(latitude, longitude) > 100;
