-- The first release planned all but the last of these otherwise. saved/pinned.tar.xz depends on this text.
CREATE STREAM Cover (ts TIMESTAMP, meter TEXT, place TEXT) TIME ts;
CREATE STREAM Voltage (ts TIMESTAMP, place TEXT, voltage DOUBLE) TIME ts LATENESS 3 SECONDS;
CREATE TABLE Places (place TEXT, zone TEXT) KEY (place);

CREATE STREAM Wide AS
SELECT window_end, count(DISTINCT place) AS places, array_agg(meter) AS meters
FROM TABLE(HOP(TABLE Cover, DESCRIPTOR(ts), 200 MILLISECONDS, 201 SECONDS))
GROUP BY window_end HAVING window_end = date_trunc('minute', window_end);

CREATE STREAM Minutes AS
SELECT date_trunc('minute', ts) AS began, place, median(voltage) AS usual FROM Voltage GROUP BY 1, place;

CREATE STREAM Peaks AS
SELECT window_start, max(usual) AS peak
FROM TABLE(TUMBLE(TABLE Minutes, DESCRIPTOR(began), 2 MINUTES)) GROUP BY window_start;

CREATE STREAM Dips AS SELECT DISTINCT ts, zone FROM Voltage JOIN Places USING (place) WHERE voltage < 200;

CREATE STREAM Pairs AS
SELECT c.ts AS opened, c.place, voltage FROM Cover c JOIN Voltage v ON c.place = v.place WITHIN 20 SECONDS;

CREATE STREAM AfterJoin AS
SELECT window_start, place, count(*) AS n, min(voltage) AS least
FROM TABLE(HOP(TABLE Pairs, DESCRIPTOR(opened), 30 SECONDS, 1 MINUTE)) GROUP BY window_start, place;

CREATE STREAM Plain AS
SELECT window_start, count(*) AS n FROM TABLE(TUMBLE(TABLE Cover, DESCRIPTOR(ts), 1 MINUTE)) GROUP BY window_start;
