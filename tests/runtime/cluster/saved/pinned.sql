CREATE STREAM Trade (ts TIMESTAMP, customer TEXT, security TEXT, side TEXT, value DOUBLE) TIME ts;

CREATE STREAM Minutes AS
SELECT date_trunc('minute', ts) AS began, side, sum(value) AS total FROM Trade GROUP BY 1, side;

CREATE STREAM Peaks AS SELECT window_start, max(total) AS peak
FROM TABLE(TUMBLE(TABLE Minutes, DESCRIPTOR(began), 5 MINUTES)) GROUP BY window_start;
