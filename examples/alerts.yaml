# Example Prometheus alerting rules. See docs/troubleshooting.md for causes and solutions.
groups:
  - name: runlog
    rules:
      - alert: RunlogStoreDown
        expr: runlog_store_up == 0
        for: 1m
        annotations:
          summary: "{{ $labels.instance }} cannot reach its store."
      - alert: RunlogCallsWaiting
        expr: max by (job, queue) (runlog_queue_age_seconds) > 300
        annotations:
          summary: "Calls have waited for {{ $labels.queue }} for over five minutes."
      - alert: RunlogLeasesLost
        expr: sum by (job) (increase(runlog_leases_lost_total[15m])) > 5
        annotations:
          summary: Workers are crashing, or stopping before their calls finish.
      - alert: RunlogModelFailing
        expr: >-
          sum by (job, model) (rate(runlog_model_failures_total[10m]))
          > sum by (job, model) (rate(runlog_model_replies_total[10m]))
        for: 10m
        annotations:
          summary: "Most attempts at {{ $labels.model }} fail."
      - alert: RunlogCommitsSlow
        expr: >-
          histogram_quantile(0.99, sum by (job, le) (rate(runlog_commit_duration_seconds_bucket[5m])))
          > 0.5
        for: 10m
        annotations:
          summary: The p99 commit latency is over 0.5 s.
