-- The nearer someone is to the spot at (60, 185), the more accurate their position has to be.
-- Each event names the sensor that it comes from, so that only one sensor counts for a person at a time.
CREATE STREAM Location (ts TIMESTAMP, person TEXT, sensor TEXT, x DOUBLE, y DOUBLE)
TIME ts LATENESS 500 MILLISECONDS;

CREATE STREAM Trespass AS
SELECT person, ts FROM Location WHERE distance(x, y, 60, 185) < 70
QUALITY accuracy < CASE WHEN distance(x, y, 60, 185) < 100 THEN 2
                        WHEN distance(x, y, 60, 185) < 200 THEN 5 ELSE 10 END;
