-- Sensors publish over MQTT, and a Kafka consumer reads each one's mean temperature by the minute.

CREATE TABLE readings (
  celsius DOUBLE,
  ts TIMESTAMP(3),
  name STRING METADATA FROM 'topic',  -- such as sensors/17/temp
  WATERMARK FOR ts AS ts - INTERVAL '5' SECOND
) WITH ('topic' = 'sensors/+/temp');

CREATE TABLE temperatures (sensor STRING METADATA FROM 'key', began TIMESTAMP(3), mean_celsius DOUBLE);

INSERT INTO temperatures
SELECT SPLIT_INDEX(name, '/', 1), window_start, AVG(celsius)
FROM TABLE(TUMBLE(TABLE readings, DESCRIPTOR(ts), INTERVAL '1' MINUTE))
GROUP BY name, window_start, window_end;
