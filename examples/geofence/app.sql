-- A worker has entered the switchyard after 10 seconds within 50 m of its centre, and has left it
-- after 10 seconds more than 70 m away. The gap between the two keeps a noisy position from flapping.

CREATE STREAM Position (ts TIMESTAMP, worker TEXT, x DOUBLE, y DOUBLE) TIME ts;

CREATE STREAM InSwitchyard AS
SELECT worker, ts, CASE state WHEN 'raised' THEN 'enter' ELSE 'leave' END AS move, duration AS dwell
FROM ALARM (Position) PARTITION BY worker
  RAISE WHEN distance(x, y, 100, 200) < 50 FOR 10 SECONDS
  CLEAR WHEN distance(x, y, 100, 200) > 70 FOR 10 SECONDS;

-- Tell the control room, but at most once an hour for each worker.
CREATE STREAM EntryNotice AS
SELECT worker, ts FROM InSwitchyard WHERE move = 'enter'
THROTTLE 1 HOUR PER worker;
