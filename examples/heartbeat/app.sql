-- A device on the roster is silent when it has sent no heartbeat for five minutes.

CREATE STREAM Heartbeat (ts TIMESTAMP, device TEXT) TIME ts;
CREATE TABLE Roster (device TEXT) KEY (device);

CREATE STREAM Silent AS
SELECT device, detection_time() AS ts
FROM SILENCE OF Heartbeat PARTITION BY device FOR 5 MINUTES EXPECTING Roster;
