# Seconds stand in for minutes, so that the story is short. No rule but the one for drift could catch this agent.
rules:
  drift: {kind: cusum, bucket: 1s, baseline: 60, spread: 0.5, threshold: 3, then: kill}
