-- Voltage quality on a 230 V supply, from one reading for each phase.

CREATE STREAM Voltage (ts TIMESTAMP, site TEXT, phase TEXT, volts DOUBLE) TIME ts;

-- A dip starts when any phase is under 90% of nominal, and ends when all are over 92%.
CREATE STREAM Dip AS
SELECT site, raised_at AS started, duration, lowest
FROM ALARM (Voltage) PARTITION BY site
  RAISE WHEN ANY phase HAS volts < 0.90 * 230
  CLEAR WHEN EVERY phase HAS volts > 0.92 * 230
  MEASURES min(volts) AS lowest
WHERE state = 'cleared';

CREATE CONTEXT TenMinutes EVERY 10 MINUTES;
CREATE CONTEXT CalendarWeek EVERY WEEK;

CREATE STREAM MeanVoltage AS
SELECT site, phase, context_start AS since, avg(volts) AS volts
FROM Voltage DURING TenMinutes
GROUP BY site, phase;

-- Each week, the share of 10-minute means that lie within 10% of nominal.
CREATE STREAM WeeklyShare AS
SELECT site, context_start AS week, count(*) AS means,
       round(100.0 * count_if(volts BETWEEN 207 AND 253) / count(*), 1) AS percent_within
FROM MeanVoltage DURING CalendarWeek
GROUP BY site;
