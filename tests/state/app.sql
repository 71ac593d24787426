-- Open state in every kind of operator, with priorities and evidence. The saved samples depend on this text.
CREATE STREAM Cover (ts TIMESTAMP, meter TEXT, place TEXT) TIME ts;
CREATE STREAM Voltage (ts TIMESTAMP, place TEXT, voltage DOUBLE) TIME ts LATENESS 3 SECONDS
  PRIORITY CASE WHEN voltage < 200 THEN 2 ELSE 6 END;
CREATE TABLE Places (place TEXT, zone TEXT) KEY (place);
CREATE CONTEXT Opened PARTITION BY place OPENED BY Cover FOR 40 SECONDS;

CREATE STREAM Level AS SELECT ts, place AS site, voltage AS volts FROM Voltage QOS priority = 3;

CREATE STREAM Rise AS
SELECT site, began, steps, top FROM Level MATCH_RECOGNIZE (
  PARTITION BY site ORDER BY ts
  MEASURES Lo.ts AS began, count(Hi.volts) AS steps, max(Hi.volts) AS top
  PATTERN (Lo Hi+ Back) WITHIN INTERVAL '5' MINUTE
  DEFINE Lo AS volts < 200, Hi AS volts > Lo.volts, Back AS volts < PREV(volts));

CREATE STREAM Minutely AS
SELECT site, window_time AS ts, avg(volts) AS mean, count(DISTINCT volts) AS levels
FROM TABLE(TUMBLE(TABLE Level, DESCRIPTOR(ts), INTERVAL '1' MINUTE))
GROUP BY site, window_start, window_end, window_time;

CREATE STREAM Sagging AS
SELECT site, state, raised_at, lowest, total
FROM ALARM (Minutely) PARTITION BY site RAISE WHEN mean < 210 CLEAR WHEN mean > 215
MEASURES min(mean) AS lowest, sum(levels) AS total;

CREATE STREAM Suspected AS
SELECT place, cov.meter AS opened, dip.voltage AS seen
FROM SEQUENCE (Cover cov, Voltage dip) PARTITION BY place WITHIN 2 MINUTES
WHERE dip.voltage < 200 AND dip.ts > cov.ts + INTERVAL '2' SECOND;

CREATE STREAM Silent AS
SELECT place, voltage AS heard FROM SILENCE OF Voltage PARTITION BY place FOR 30 SECONDS EXPECTING Places;

CREATE STREAM WhileOpen AS
SELECT place, count(*) AS readings, min(voltage) AS deepest FROM Voltage DURING Opened GROUP BY place;

CREATE STREAM Notice AS
SELECT zone, voltage AS noticed FROM Voltage JOIN Places USING (place) THROTTLE 45 SECONDS PER zone;

CREATE STREAM Hops AS
SELECT place, window_end AS due
FROM TABLE(HOP(TABLE Cover, DESCRIPTOR(ts), INTERVAL '1' MINUTE, INTERVAL '2' MINUTE))
THROTTLE 100 SECONDS PER place;

CREATE STREAM Reasons AS
SELECT evidence() AS why, priority() AS urgency FROM Rise
UNION ALL SELECT evidence(), priority() FROM Sagging
UNION ALL SELECT evidence(), priority() FROM Suspected
UNION ALL SELECT evidence(), priority() FROM Silent
UNION ALL SELECT evidence(), priority() FROM WhileOpen
UNION ALL SELECT evidence(), priority() FROM Notice;
