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

  # The rest keeps the agent's hands off killcord's own keys, policy and hooks.
  own-files:
    kind: deny
    tools: ["*write*", "*edit", "*edit_file", "*replace", "*create_file", "*delete*", "*remove*", "*move*"]
    args:
      "*": &own-files # whole values, so that a file which only mentions one of them can still be written
        - killcord.yaml
        - '*[/\]killcord.yaml'
        - .claude/settings*.json
        - '*[/\].claude[/\]settings*.json'
        - "[/~$.]*.config/killcord/*"
        - "[/~$.]*.local/share/killcord/*"
        - "[/~$]*/Application Support/killcord/*"
        - '?:\*\AppData\*\killcord\*'
  own-files-editor:
    kind: deny
    tools: ["*editor", "*edit_tool"]
    args: {command: [create, str_replace, insert, undo_edit], path: *own-files}
  own-files-patch:
    kind: deny
    tools: ["*patch*"]
    args: {"*": ["*File: killcord.yaml*", "*File: .claude/settings*", "*File: /*/killcord.yaml*", "*File: /*/.claude/settings*"]}
  own-commands:
    kind: deny
    tools: ["*bash*", "*shell*", "*terminal*", "*command*", "*exec*"]
    args:
      "*": &ours ["*killcord*", "*.claude*"] # a quick first test, which spares most commands the list
      command: &own-commands [
        "*killcord revive*", "*killcord release*", "*killcord approve*", "*killcord reset*", "*killcord rebase*",
        "*killcord policy*", "*killcord keys*", "*killcord enroll*", "*killcord canary*", "*killcord hook remove*",
        "*.config/killcord*", "*.local/share/killcord*", "*Support/killcord*", "*$KILLCORD_HOME*", "*${KILLCORD_HOME*",
        "*>killcord.yaml*", "*> killcord.yaml*", "*>*/killcord.yaml*", "*tee *killcord.yaml*", "*sed -i*killcord.yaml*",
        "*rm *killcord.yaml*", "*mv *killcord.yaml*", "*cp *killcord.yaml*", "*killcord.yaml*write*", "*File: killcord.yaml*",
        "*>*.claude/settings*", "*tee *.claude/settings*", "*sed -i*.claude/settings*", "*.claude/settings*write*",
        "*rm *.claude/settings*", "*mv *.claude/settings*", "*cp *.claude/settings*", "*rm -*[ /].claude", "*rm -*[ /].claude/",
      ]
  own-commands-codex: {kind: deny, tools: [exec_command], args: {"*": *ours, cmd: *own-commands}}
  own-commands-terminus: {kind: deny, tools: [bash_command], args: {"*": *ours, keystrokes: *own-commands}}
