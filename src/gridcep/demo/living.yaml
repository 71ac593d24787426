# Two substations with three streets each. A fibre in each transformer's winding is cheap and exact; a thermal
# camera can stand in for it, and the clamps are never good enough.
nodes:
  control: {role: control room, memory: 100000, cpu: 3}
  north: {role: substation, memory: 20000}
  south: {role: substation, memory: 20000}
  mill-lane: {role: street, memory: 1500, cpu: 0.25}
  high-street: {role: street, memory: 1500, cpu: 0.25}
  quay-road: {role: street, memory: 1500, cpu: 0.25}
  elm-grove: {role: street, memory: 1500, cpu: 0.25}
  kiln-way: {role: street, memory: 1500, cpu: 0.25}
  station-row: {role: street, memory: 1500, cpu: 0.25}

link_defaults: {bandwidth: 256 kbit/s}
links:
  - {a: control, b: north, latency: 8 ms, bandwidth: 10 Mbit/s}
  - {a: control, b: south, latency: 12 ms, bandwidth: 10 Mbit/s}
  - {a: north, b: mill-lane, latency: 40 ms}
  - {a: north, b: high-street, latency: 55 ms}
  - {a: north, b: quay-road, latency: 70 ms}
  - {a: south, b: elm-grove, latency: 35 ms}
  - {a: south, b: kiln-way, latency: 50 ms}
  - {a: south, b: station-row, latency: 65 ms}

producers:
  Reading: {role: street, key: place, rate: 120/s}
  CoverOpen: {role: street, key: place, rate: 10/min}
  Supply: {role: street, key: place, rate: 4/s}
  Winding: {role: substation, key: transformer, rate: 2/s}

sensors:
  controller: {heal: 5 s, hold: 5 s}
  sources:
    north-fibre:
      stream: Winding
      key: transformer
      targets: [north]
      configurations: {normal: {power: 120 mW, interval: 1 s, accuracy: 0.4}}
      model: {noise: [celsius], fails: 20 s, recovers: 50 s}
    south-fibre:
      stream: Winding
      key: transformer
      targets: [south]
      configurations: {normal: {power: 120 mW, interval: 1 s, accuracy: 0.4}}
      model: {noise: [celsius]}
    north-camera:
      stream: Winding
      key: transformer
      targets: [north]
      configurations: {normal: {power: 900 mW, interval: 1 s, accuracy: 1.5}}
      model: {noise: [celsius]}
    north-clamp:
      stream: Winding
      key: transformer
      targets: [north]
      battery: 64%
      configurations: {normal: {power: 15 mW, interval: 1 s, accuracy: 4}}
      model: {noise: [celsius]}
    south-clamp:
      stream: Winding
      key: transformer
      targets: [south]
      battery: 91%
      configurations: {normal: {power: 15 mW, interval: 1 s, accuracy: 4}}
      model: {noise: [celsius]}
