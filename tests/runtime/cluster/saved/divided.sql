CREATE STREAM Trade (ts TIMESTAMP, customer TEXT, security TEXT, side TEXT, value DOUBLE) TIME ts;

CREATE STREAM Step AS SELECT * FROM Trade MATCH_RECOGNIZE (ORDER BY ts
    MEASURES A.customer AS one, B.customer AS other PATTERN (A B) DEFINE B AS B.value > A.value);

CREATE STREAM Total AS SELECT customer, count(*) AS n
FROM TABLE(TUMBLE(TABLE Trade, DESCRIPTOR(ts), INTERVAL '2' MINUTE)) GROUP BY customer, window_end;

CREATE STREAM Earliest AS SELECT customer FROM Total THROTTLE 1 SECOND;
