# Prometheus alerts for any service that uses tower-lock.
groups:
  - name: tower-lock
    rules:
      - alert: LockSuccessRateLow
        # Counts the failures, since a resource that never got its lock may have no successes to
        # count. Callers that left, bad keys and a shutdown say nothing about the lock.
        expr: |
          1 -
            sum by (job, resource) (rate(tower_lock_acquisitions_total{outcome=~"busy|overloaded|unavailable"}[5m]))
            /
            sum by (job, resource) (rate(tower_lock_acquisitions_total{outcome=~"acquired|busy|overloaded|unavailable"}[5m]))
          < 0.95
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of requests for {{ $labels.resource }} get their lock"

      - alert: LockHoldsTooLong
        expr: sum by (job, resource) (increase(tower_lock_long_holds_total[5m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "Holds of {{ $labels.resource }} are lasting longer than expected"

      - alert: LockReleasesFailing
        expr: sum by (job, resource) (increase(tower_lock_release_failures_total[5m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "Releases of {{ $labels.resource }} are failing, so keys may stay locked until their leases end"

      - alert: LockLeasesLost
        expr: sum by (job, resource) (increase(tower_lock_lost_leases_total[5m])) > 0
        labels:
          severity: critical
        annotations:
          summary: "Locks on {{ $labels.resource }} were lost while held, so some outcomes are unknown"
