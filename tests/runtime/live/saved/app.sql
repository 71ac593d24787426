-- One query for each kind of operator that keeps state. The saved folders beside it depend on this text.
CREATE STREAM Reading (ts TIMESTAMP, id BIGINT, meter TEXT, volts DOUBLE) TIME ts LATENESS 2 SECONDS ID id;
CREATE STREAM Cover (ts TIMESTAMP, meter TEXT) TIME ts;
CREATE TABLE Meters (meter TEXT, transformer TEXT) KEY (meter);
CREATE CONTEXT Opened PARTITION BY meter OPENED BY Cover FOR 15 SECONDS;

CREATE STREAM Rise AS
SELECT * FROM Reading MATCH_RECOGNIZE (
  PARTITION BY meter ORDER BY ts
  MEASURES A.ts AS began, count(B.volts) AS steps, avg(B.volts) AS mean
  PATTERN (A B+ C) WITHIN INTERVAL '1' MINUTE
  DEFINE B AS volts > A.volts, C AS volts < PREV(volts));

CREATE STREAM Tumbling AS
SELECT meter, window_start, avg(volts) AS mean, count(DISTINCT volts) AS levels
FROM TABLE(TUMBLE(TABLE Reading, DESCRIPTOR(ts), INTERVAL '20' SECOND))
GROUP BY meter, window_start, window_end;

CREATE STREAM Hopping AS
SELECT window_start, max(volts) AS highest
FROM TABLE(HOP(TABLE Reading, DESCRIPTOR(ts), INTERVAL '10' SECOND, INTERVAL '30' SECOND))
GROUP BY window_start, window_end;

CREATE STREAM Suspected AS
SELECT meter, c.ts AS opened, r.ts AS seen
FROM SEQUENCE (Cover c, Reading r) PARTITION BY meter WITHIN 1 MINUTE
WHERE r.volts < 200;

CREATE STREAM Silent AS
SELECT meter, detection_time() AS ts
FROM SILENCE OF Reading PARTITION BY meter FOR 40 SECONDS EXPECTING Meters;

CREATE STREAM WhileOpen AS
SELECT meter, context_start AS since, count(*) AS readings FROM Reading DURING Opened GROUP BY meter;

CREATE STREAM Dip AS
SELECT meter, state, raised_at
FROM ALARM (Reading) PARTITION BY meter RAISE WHEN volts < 203 CLEAR WHEN volts > 225;

CREATE STREAM Notice AS
SELECT transformer, ts FROM Reading JOIN Meters USING (meter) THROTTLE 25 SECONDS PER transformer;

CREATE STREAM Anything AS SELECT ts, meter FROM Cover UNION ALL SELECT ts, meter FROM Reading WHERE volts > 230;
