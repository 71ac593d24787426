-- Ignore a meter's last gasp if its power is restored within 45 seconds. Report an outage when at least
-- two meters, and 30% of those on a transformer, go out within 60 seconds.

CREATE STREAM LastGasp (ts TIMESTAMP, meter TEXT) TIME ts;
CREATE STREAM PowerRestored (ts TIMESTAMP, meter TEXT) TIME ts;
CREATE TABLE Meters (meter TEXT, transformer TEXT) KEY meter;

CREATE TABLE Transformers AS
SELECT transformer, count(*) AS meters FROM Meters GROUP BY transformer;

CREATE STREAM MeterOut AS
SELECT meter, detection_time() AS ts
FROM SEQUENCE (LastGasp gasp, NOT PowerRestored) PARTITION BY meter WITHIN 45 SECONDS;

CREATE STREAM Outage AS
SELECT transformer, ts, meters_out
FROM MeterOut JOIN Meters USING (meter) JOIN Transformers USING (transformer)
MATCH_RECOGNIZE (
  PARTITION BY transformer
  MEASURES Enough.ts AS ts, array_agg(DISTINCT meter) AS meters_out
  PATTERN (Earlier*? Enough) WITHIN 60 SECONDS
  DEFINE Enough AS count(DISTINCT meter) >= 2 AND 100 * count(DISTINCT meter) >= 30 * meters);
