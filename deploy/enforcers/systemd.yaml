# killcord enforce --commands deploy/enforcers/systemd.yaml
#
# Each agent is the instance of a template unit that has its name: billing is agent@billing.service.
# Give that unit a short TimeoutStopSec: by default systemd waits 90 s for a process that ignores SIGTERM.
running: |
  units=$(systemctl list-units --plain --no-legend --full --state=active,activating,deactivating 'agent@*.service')
  printf '%s\n' "$units" | sed -n 's/^agent@\([^ ]*\)\.service .*/\1/p'
stop: systemctl stop "agent@$KILLCORD_AGENT.service"
start: systemctl start "agent@$KILLCORD_AGENT.service"
