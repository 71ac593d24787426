CREATE STREAM Cover (ts TIMESTAMP, meter TEXT, place TEXT) TIME ts;
CREATE STREAM Voltage (ts TIMESTAMP, place TEXT, voltage DOUBLE) TIME ts;
CREATE STREAM Low AS SELECT place, voltage FROM Voltage WHERE voltage < 207;
CREATE STREAM Suspected AS SELECT place, c.meter, c.ts AS opened, v.ts AS seen
FROM SEQUENCE (Cover c, Voltage v) PARTITION BY place WITHIN 2 MINUTES;
