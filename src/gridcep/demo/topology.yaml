# Each street has a concentrator, which reaches the control room through the substation.
nodes:
  control: {memory: 100000, cpu: 3}
  substation: {memory: 20000, cpu: 1}
  mill-lane: {role: street, memory: 2000, cpu: 0.25}
  high-street: {role: street, memory: 2000, cpu: 0.25}
  quay-road: {role: street, memory: 2000, cpu: 0.25}

links:
  - {a: control, b: substation, latency: 8 ms, bandwidth: 10 Mbit/s}
  - {a: substation, b: mill-lane, latency: 40 ms, jitter: 15 ms, bandwidth: 64 kbit/s}
  - {a: substation, b: high-street, latency: 55 ms, jitter: 15 ms, bandwidth: 64 kbit/s}
  - {a: substation, b: quay-road, latency: 70 ms, jitter: 15 ms, bandwidth: 64 kbit/s}

producers:
  Reading: {role: street, key: place, rate: 1/s}
  CoverOpen: {role: street, key: place, rate: 6/d}

consumers:
  Tampering: control
  VoltageDip: control
