# The tests that stop members expect the hub to notice soon.
controllerManager:
  extraArgs: {cluster-probe-interval: 1s, cluster-failure-threshold: 10s, cluster-success-threshold: 0s}
