nodes: {c: {cpu: 0.05}, a: {cpu: 0.05}, b: {cpu: 10}}
links: [{a: a, b: b, latency: 1 ms}, {a: b, b: c, latency: 1 ms}]
producers:
  Trade: {nodes: [a, b], key: customer}
