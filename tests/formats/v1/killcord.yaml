version: 1
extends: default
rules:
  calls: {kind: limit, max: 10, per: 400d, then: kill}
  spend: {kind: limit, sum: cost, max: 5, per: 400d, then: refuse}
  refunds: {kind: deny, tools: [refund], then: hold}
  spawning: {kind: spawn}
  injected: {kind: taint, sources: [browse], sinks: [delete], then: refuse}
  bait: {kind: canary, values: [k3J9x2LmQ8vT5wZ7r4Nc6Yb1], then: kill}
