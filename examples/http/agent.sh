#!/bin/sh
# An agent that is stuck in a loop, and asks before each call. Start `killcord serve`, then: sh examples/http/agent.sh
set -eu

post() {
    curl --silent --fail-with-body --max-time 30 --header 'Content-Type: application/json' \
        ${KILLCORD_CREDENTIAL:+--header "Authorization: Bearer $KILLCORD_CREDENTIAL"} \
        --data "$2" "${KILLCORD_URL:-http://127.0.0.1:7410}/v1/$1"
}

for number in 1 2 3 4 5; do
    call='"agent": "librarian", "session": "run-'$$'", "id": "call-'$number'", "tool": "search"'
    # Only a yes has a successful status, so a monitor that is down is a no as well.
    if ! answer=$(post calls '{'"$call"', "args": {"title": "Middlemarch"}}'); then
        echo "${answer:-The monitor did not answer.}"
        exit 1
    fi
    echo "searched"
    post outcomes '{'"$call"', "outcome": "ok", "result": "no match"}'
done
