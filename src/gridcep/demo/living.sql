CREATE STREAM Reading (ts TIMESTAMP, meter TEXT, place TEXT, voltage DOUBLE) TIME ts;
CREATE STREAM CoverOpen (ts TIMESTAMP, meter TEXT, place TEXT) TIME ts;
CREATE STREAM Supply (ts TIMESTAMP, meter TEXT, place TEXT, kind TEXT) TIME ts PRIORITY 8;
CREATE STREAM Winding (ts TIMESTAMP, transformer TEXT, sensor TEXT, celsius DOUBLE)
TIME ts LATENESS 500 MILLISECONDS;

CREATE STREAM Tampering AS
-- The cover is opened, and soon the voltage at that meter is far too low.
SELECT meter, c.place, r.voltage, c.ts AS opened
FROM SEQUENCE (CoverOpen c, Reading r WHERE r.voltage < 180)
  PARTITION BY meter WITHIN 15 SECONDS
QOS latency <= 500 ms AND priority = 1 AND memory <= 1000 EVENTS;

CREATE STREAM TamperWave AS
-- Two meters of one street within a minute: someone is going from door to door.
SELECT place, array_agg(t.meter) AS meters
FROM AT LEAST 2 DISTINCT meter OF (Tampering t)
  PARTITION BY place WITHIN 1 MINUTE CONSUME
QOS latency <= 1000 ms AND priority = 1;

CREATE STREAM Undervoltage AS
SELECT meter, place, state, lowest
FROM ALARM (Reading) PARTITION BY meter, place
  RAISE WHEN voltage < 207 FOR 2 SECONDS
  CLEAR WHEN voltage > 212
  MEASURES min(voltage) AS lowest
QOS latency <= 1000 ms AND priority = 3;

CREATE STREAM Overheating AS
SELECT transformer, state, hottest
FROM ALARM (Winding) PARTITION BY transformer
  RAISE WHEN celsius > 95
  CLEAR WHEN celsius < 88
  MEASURES max(celsius) AS hottest
QOS priority = 2
QUALITY accuracy < 2;

CREATE STREAM Ageing AS
-- It asks for more than the camera can give, so it gets a proposal while a fibre is out.
SELECT transformer, window_start, avg(celsius) AS celsius
FROM TABLE(TUMBLE(TABLE Winding, DESCRIPTOR(ts), INTERVAL '10' SECOND))
GROUP BY transformer, window_start, window_end
QOS priority = 7
QUALITY accuracy < 1;

CREATE STREAM Interruption AS
-- A recloser brings the supply back. In a storm these come faster than the gateway can match them.
SELECT meter, lost.place, lost.ts AS lost, back.ts AS restored
FROM SEQUENCE (Supply lost WHERE kind = 'lost', Supply back WHERE kind = 'restored')
  PARTITION BY meter WITHIN 2 SECONDS
QOS priority = 8 AND memory <= 3000 EVENTS ON OVERLOAD SHED;

CREATE STREAM OutageSize AS
SELECT place, window_start, count(*) AS meters
FROM TABLE(TUMBLE(TABLE Interruption, DESCRIPTOR(restored), INTERVAL '10' SECOND))
GROUP BY place, window_start, window_end
QOS priority = 8 ON OVERLOAD SHED;
