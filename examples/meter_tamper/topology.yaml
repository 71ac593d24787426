# Three streets report over narrow power-line links to two data concentrators,
# which reach the control centre through a substation.

profiles:
  street: {memory: 16000, cpu: 0.5}
  concentrator: {memory: 64000, cpu: 1}
  server: {memory: 1000000, cpu: 3}

nodes:
  control: server
  substation: {memory: 250000, cpu: 2}
  concentrator-north: concentrator
  concentrator-south: concentrator
  elm-street: street
  mill-lane: street
  harbour: street

links:
  - {a: control, b: substation, latency: 5 ms, bandwidth: 100 Mbit/s}
  - {a: substation, b: concentrator-north, latency: 20 ms, bandwidth: 1 Mbit/s, jitter: 5 ms}
  - {a: substation, b: concentrator-south, latency: 20 ms, bandwidth: 1 Mbit/s, jitter: 5 ms}
  - {a: concentrator-north, b: elm-street, latency: 60 ms, bandwidth: 64 kbit/s, jitter: 20 ms}
  - {a: concentrator-north, b: mill-lane, latency: 80 ms, bandwidth: 64 kbit/s, jitter: 20 ms}
  - {a: concentrator-south, b: harbour, latency: 45 ms, bandwidth: 64 kbit/s, jitter: 20 ms}

# An event arises on the node that its place names. Both streams are divided in the same way,
# so the query, which works place by place, can run in each street.
producers:
  CoverOpenAlert: {role: street, key: place, rate: 6/min}
  BadVoltage: {role: street, key: place, rate: 3/s}

consumers:
  MeterSuspected: control
