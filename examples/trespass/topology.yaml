# Alice's phone and a camera can each tell where she is. `gridcep simulate` takes Location.csv as the truth
# and lets these sensors observe it; the camera fails while it is in use.

nodes:
  gateway: {memory: 20000}
  control: {memory: 1000000, cpu: 3}

links:
  - {a: gateway, b: control, latency: 20 ms, bandwidth: 1 Mbit/s}

producers:
  Location: {node: gateway, rate: 1/s}

consumers:
  Trespass: control

sensors:
  budgets:
    phone: 2.5 W
  sources:
    ble:
      stream: Location
      key: person
      targets: [alice]
      budget: phone
      coverage: [{x: 280, y: 185, radius: 85}, {x: 160, y: 185, radius: 85}]
      configurations:
        saving: {power: 250 mW, interval: 1 s, accuracy: 6}
        normal: {power: 426 mW, interval: 1 s, accuracy: 2}
    lte:
      stream: Location
      key: person
      targets: [alice]
      budget: phone
      battery: 80%
      configurations:
        normal: {power: 1634 mW, interval: 1 s, accuracy: 0.5}
      model: {full_battery: 10 Wh}
    camera:
      stream: Location
      key: person
      coverage: [{x: 100, y: 185, radius: 40}]
      configurations:
        normal: {power: 374 mW, interval: 1 s, accuracy: 0.5, resolution: 1080}
      model: {fails: 95 s}
