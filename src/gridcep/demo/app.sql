CREATE STREAM Reading (ts TIMESTAMP, meter TEXT, place TEXT, voltage DOUBLE) TIME ts;
CREATE STREAM CoverOpen (ts TIMESTAMP, meter TEXT, place TEXT) TIME ts;

-- The cover is opened, then the voltage at that meter is bad within two minutes.
CREATE STREAM Tampering AS
SELECT meter, c.place, c.ts AS opened, r.ts AS seen, r.voltage
FROM SEQUENCE (CoverOpen c, Reading r WHERE r.voltage < 207) PARTITION BY meter WITHIN 2 MINUTES
QOS latency <= 500 ms AND priority = 1 AND memory <= 5000 EVENTS;

-- Three or more readings in a row below 90% of 230 V, then recovery.
CREATE STREAM VoltageDip AS
SELECT * FROM Reading MATCH_RECOGNIZE (
  PARTITION BY meter ORDER BY ts
  MEASURES FIRST(LOW.ts) AS began, BACK.ts AS ended, MIN(LOW.voltage) AS lowest
  PATTERN (LOW{3,} BACK) WITHIN INTERVAL '1' HOUR
  DEFINE LOW AS voltage < 207, BACK AS voltage >= 207)
QOS latency <= 2000 ms;
