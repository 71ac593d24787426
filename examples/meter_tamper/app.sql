-- A meter is suspected of tampering when its cover is opened and, within two minutes,
-- a sensor at the same place reports a bad voltage.

CREATE STREAM CoverOpenAlert (ts TIMESTAMP, meter TEXT, place TEXT) TIME ts LATENESS 5 SECONDS;
CREATE STREAM BadVoltage (ts TIMESTAMP, sensor TEXT, place TEXT, voltage DOUBLE) TIME ts PRIORITY 1;

CREATE STREAM MeterSuspected AS
SELECT place, c.meter, c.ts AS opened, v.ts AS seen
FROM SEQUENCE (CoverOpenAlert c, BadVoltage v) PARTITION BY place WITHIN 2 MINUTES
QOS latency <= 2000 ms AND priority = 1 AND memory <= 10000 EVENTS;
