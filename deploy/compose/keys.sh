#!/bin/sh
# Make the compose stack's keys, once, and give each role's volume only its share.
#
#   keys.sh FOLDER AGENT...
set -eu
cd "$1"
shift
export KILLCORD_HOME=monitor KILLCORD_OPERATOR_KEY=operator/operator.key

killcord init --policy-file operator/killcord.yaml > /dev/null
cp monitor/trust.json monitor/identity.key gateway/
cp monitor/trust.json monitor/identity.key operator/
cp monitor/trust.json agents/
for agent in "$@"; do
    killcord enroll "$agent" > "agents/$agent"
done
