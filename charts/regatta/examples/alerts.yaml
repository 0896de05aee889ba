# Scrapes Regatta with the Prometheus operator, and alerts on conditions that require manual action.
serviceMonitor:
  enabled: true
extraObjects:
  - apiVersion: monitoring.coreos.com/v1
    kind: PrometheusRule
    metadata: {name: regatta}
    spec:
      groups:
        - name: regatta
          rules:
            - alert: RegattaHasNoLeader
              expr: absent(regatta_leader == 1)
              for: 2m
              annotations: {summary: Nothing is delivered. Run regatta doctor.}
            - alert: RegattaRecoversFromPanics
              expr: increase(regatta_recovered_panics_total[10m]) > 0
              annotations: {summary: Some work fails with a panic. The controller manager's log has the location.}
            - alert: RegattaMemberNotReady
              expr: regatta_cluster_ready == 0
              for: 5m
              annotations: {summary: "The hub cannot use {{ $labels.cluster }}. Run regatta doctor."}
            - alert: RegattaEvictionPaused
              expr: regatta_eviction_paused == 1
              for: 5m
              annotations: {summary: Most members are silent at once. Check the hub's network.}
            - alert: RegattaWritesFail
              expr: sum by (cluster) (rate(regatta_member_writes_total{result="error"}[10m])) > 0
              for: 30m
              annotations: {summary: "Writes to {{ $labels.cluster }} keep failing. Run regatta status."}
            - alert: RegattaMemberCredentialExpires
              expr: regatta_cluster_credential_expiry_seconds - time() < 14 * 86400
              annotations: {summary: "The {{ $labels.part }} of {{ $labels.cluster }} runs out. Run regatta rotate."}
            - alert: RegattaCertificatesNotRenewed
              expr: regatta_hub_credential_expiry_seconds - time() < 30 * 86400
              annotations: {summary: The certificates CronJob has not renewed the hub's certificates.}
            - alert: RegattaEtcdFillsUp
              expr: etcd_mvcc_db_total_size_in_bytes / etcd_server_quota_backend_bytes > 0.8
              for: 10m
              annotations: {summary: The hub's etcd is near its quota.}
