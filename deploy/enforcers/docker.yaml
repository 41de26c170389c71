# killcord enforce --commands deploy/enforcers/docker.yaml
#
# Start each agent with: docker run --label killcord.agent=NAME ...
# A revive starts all of the agent's stopped containers, so remove those that you no longer want, and do not use --rm.
running: |
  docker ps --filter label=killcord.agent --format '{{.Label "killcord.agent"}}'
stop: |
  containers=$(docker ps --quiet --filter "label=killcord.agent=$KILLCORD_AGENT")
  [ -z "$containers" ] || docker kill $containers
start: |
  containers=$(docker ps --quiet --filter status=exited --filter "label=killcord.agent=$KILLCORD_AGENT")
  docker start $containers
