-- The saved run over files beside it depends on this text, on topology.yaml and on trades.csv.
CREATE STREAM Trade (ts TIMESTAMP, customer TEXT, security TEXT, side TEXT, value DOUBLE) TIME ts;

CREATE CONTEXT TradingDay EVERY DAY;

CREATE STREAM Speculation AS
SELECT customer, security, sell.ts
FROM SEQUENCE (Trade buy WHERE side = 'buy' AND value > 1000000,
               Trade sell WHERE side = 'sell' AND value > 1000000)
DURING TradingDay PARTITION BY customer, security CONSUME;

CREATE STREAM SpeculativeCustomer AS
SELECT customer, LAST(s.ts) AS ts
FROM AT LEAST 3 OF (Speculation s) PARTITION BY customer WITHIN 30 DAYS CONSUME;
