# Prometheus alerts. Set THINK_PROXY_METRICS_TOKEN on each replica, and add to prometheus.yml:
#
#   rule_files: [alerts.yaml]
#   scrape_configs:
#     - job_name: think-proxy
#       authorization: {credentials_file: /etc/prometheus/think-proxy-token}
#       static_configs: [{targets: ["REPLICA:8788"]}]
#
# The thresholds are starting points, not measurements.
groups:
  - name: think-proxy
    rules:
      - alert: ThinkProxyDown
        expr: up{job="think-proxy"} == 0 or absent(up{job="think-proxy"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A replica can't be scraped. It is down, or the metrics token is wrong.

      # A caller's own mistakes and hang-ups are 4xx, and don't count.
      - alert: ThinkProxyTurnsFailing
        expr: |
          sum by (route) (rate(think_proxy_errors_total{status=~"5.."}[5m]))
            / sum by (route) (rate(think_proxy_turns_total[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of a route's turns fail. `think-proxy tail` shows the errors.

      - alert: ThinkProxyStoreFailing
        expr: increase(think_proxy_faults_total{kind=~"store_read|store_write"}[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The store keeps failing, so the model does not get its thoughts back.

      - alert: ThinkProxyLogLinesLost
        expr: increase(think_proxy_log_lines_lost_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Lines never reached the log. Check the state directory's disk.

      - alert: ThinkProxyFaults
        expr: increase(think_proxy_faults_total{kind=~"internal|redact|log_write"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The proxy, its redact patterns or its log failed. Standard error has the cause.

      - alert: ThinkProxyRoundsLost
        expr: |
          sum by (route) (rate(think_proxy_notes_total{code="rounds_lost"}[15m]))
            / sum by (route) (rate(think_proxy_turns_total[15m])) > 0.01
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of a route's turns lose earlier thoughts. Their notes give the cause.

      # A guard that can't decide stops the call, so a hook that is down stops them all.
      - alert: ThinkProxyGuardUndecided
        expr: |
          sum by (route, guard) (rate(think_proxy_guard_undecided_total[10m]))
            / sum by (route, guard) (rate(think_proxy_guard_checks_total[10m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A guard, its judge or its hook often can't decide. `think-proxy tail` says why.

      - alert: ThinkProxyBrokenEdit
        expr: sum(rate(think_proxy_notes_total{code="broken_edit"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The config or a policy is broken, and a restart may fail. Run `think-proxy check`.

      - alert: ThinkProxySlow
        expr: |
          histogram_quantile(0.99,
            sum by (instance, le) (rate(think_proxy_added_latency_seconds_bucket[5m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One turn in a hundred waits over a second in the proxy. Check its CPU and store.
