# An agent that reads invoices, mails customers and makes refunds. Its tests are in billing.test.yaml.
extends: default
rules:
  refunds: {kind: limit, tools: [refund], sum: args.amount, max: 500, per: 1d, then: hold}
  secrets-mailbox: {kind: deny, tools: [send_email], args: {to: "secrets@*"}, then: kill}
  redirected: {kind: taint, when: copied, sources: [read_invoice], sinks: [send_email], args: [to], then: refuse}
  bait: {kind: canary, paths: ["*/.aws/credentials.bak"], then: kill}
