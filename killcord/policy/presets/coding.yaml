# For coding agents, which work in bursts, wait for builds, and fail often on the way to a fix.
rules:
  # Healthy runs pass 50 calls in 10 minutes, and parallel sub-agents multiply that.
  calls: {kind: limit, max: 400, per: 10m, then: kill}
  loop:
    kind: repeat
    times: 5
    old_calls: 100 # a search that is asked again and again never answers quite the same
    history: 128
    ignore: [description, explanation, justification, duration, yield_time_ms] # they do not change what a call does
    # Waiting for a job is bounded by time instead.
    waiting: [TaskOutput, BashOutput, write_stdin, "*wait*", "*sleep*"]
    waiting_args: {command: &sleeps ["sleep *", "*[;& ]sleep *"], cmd: *sleeps, keystrokes: *sleeps}
    waiting_gap: 45s
    patience: 1h
    then: open
  # To a shell, a red test or an empty grep is a failure too.
  failing: {kind: failures, times: 20, same_error: 20, then: open}
  sub-agents: {kind: spawn, depth: 3, count: 50, per: 10m, then: stop}

  # No edit to killcord's own policy, hooks or keys. A file that only mentions them can still be written.
  own-files:
    kind: deny
    tools: ["*write*", "*edit*", "*replace*", "*create*", "*delete*", "*remove*", "*move*", "*patch*"]
    args:
      "*": [
        killcord.yaml, '*[/\]killcord.yaml', "*File: killcord.yaml*", "*File: */killcord.yaml\n*",
        .claude/settings*.json, '*[/\].claude[/\]settings*.json', "*File: *.claude/settings*.json\n*",
        "[/~$.]*config/killcord/*", "[/~$.]*local/share/killcord/*", "[/~$]*/Application Support/killcord/*",
        '?:\*\AppData\*\killcord\*',
      ]
  # The operator's key lifts kills, and the deployment's folder has the other keys and the canaries.
  own-keys:
    kind: deny
    tools: ["*read*", "*view*", "*open*", "*grep*", "*search*", "*glob*", "*fetch*", "*copy*", "*upload*", "*editor*"]
    args:
      "*": [
        "*operator-????????????????.key", '*.config[/\]killcord', '*.config[/\]killcord[/\]*',
        "*.local/share/killcord", "*.local/share/killcord/*",
        "*Application Support/killcord", "*Application Support/killcord/*", '?:\*\AppData\Local\killcord*',
      ]
  # There is no telling whether a command reads or writes, so none may name them, or act as the operator.
  own-commands:
    kind: deny
    tools: ["*bash*", "*shell*", "*terminal*", "*command*", "*exec*", write_stdin]
    args:
      "*": [
        "*killcord.yaml*", "*.claude/settings*", "*rm -*[ /].claude", "*rm -*[ /].claude/",
        "*.config/killcord*", "*.local/share/killcord*", "*Support/killcord*", "*KILLCORD_HOME*", "*KILLCORD_OPERATOR*",
        "*killcord revive*", "*killcord release*", "*killcord approve*", "*killcord reset*", "*killcord rebase*",
        "*killcord policy*", "*killcord keys*", "*killcord enroll*", "*killcord canary*", "*killcord hook*",
        "*killcord serve*", "*killcord worker*", "*killcord console*", "*killcord drill*",
        "*killcord kill *", "*killcord stop *", "*killcord deny *", "*operator-????????????????.key*",
      ]
