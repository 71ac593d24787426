-- Trace complaints of pain within the first 24 hours of a patient's treatment.

CREATE STREAM Treatment (ts TIMESTAMP, patient TEXT, drug TEXT) TIME ts;
CREATE STREAM Complaint (ts TIMESTAMP, patient TEXT, kind TEXT, severity BIGINT) TIME ts;

CREATE CONTEXT AfterTreatment PARTITION BY patient OPENED BY Treatment FOR 24 HOURS;

CREATE STREAM EarlyPain AS
SELECT * FROM Complaint DURING AfterTreatment WHERE kind = 'pain';

-- When the 24 hours are over, sum up each treatment that was followed by pain.
CREATE STREAM PainfulTreatment AS
SELECT patient, drug, context_start AS treated, count(*) AS complaints, max(severity) AS worst
FROM Complaint DURING AfterTreatment
WHERE kind = 'pain'
GROUP BY patient, drug;
