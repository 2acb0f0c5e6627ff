# promtool test rules examples/shop/alerts.test.yml
rule_files:
  - alerts.yml

tests:
  - name: a success rate under 95% fires once it has lasted five minutes
    interval: 1m
    input_series:
      - series: tower_lock_acquisitions_total{job="shop", instance="a", resource="product", outcome="acquired"}
        values: 0+94x20
      - series: tower_lock_acquisitions_total{job="shop", instance="b", resource="product", outcome="busy"}
        values: 0+6x20
    alert_rule_test:
      - { alertname: LockSuccessRateLow, eval_time: 4m, exp_alerts: [] }
      - alertname: LockSuccessRateLow
        eval_time: 15m
        exp_alerts:
          - exp_labels: { job: shop, resource: product, severity: warning }
            exp_annotations: { summary: Only 94% of requests for product get their lock }

  - name: a store that never answered fires
    interval: 1m
    input_series:
      - series: tower_lock_acquisitions_total{job="shop", resource="product", outcome="unavailable"}
        values: 0+10x20
    alert_rule_test:
      - alertname: LockSuccessRateLow
        eval_time: 15m
        exp_alerts:
          - exp_labels: { job: shop, resource: product, severity: warning }
            exp_annotations: { summary: Only 0% of requests for product get their lock }

  - name: 96%, callers that left and an idle resource are quiet
    interval: 1m
    input_series:
      - series: tower_lock_acquisitions_total{job="shop", resource="product", outcome="acquired"}
        values: 0+96x20
      - series: tower_lock_acquisitions_total{job="shop", resource="product", outcome="busy"}
        values: 0+4x20
      - series: tower_lock_acquisitions_total{job="shop", resource="product", outcome="cancelled"}
        values: 0+50x20
      - series: tower_lock_acquisitions_total{job="shop", resource="reports", outcome="busy"}
        values: 7+0x20
    alert_rule_test:
      - { alertname: LockSuccessRateLow, eval_time: 15m, exp_alerts: [] }

  - name: one long hold, failed release or lost lease fires its own alert for five minutes
    interval: 1m
    input_series:
      - series: tower_lock_long_holds_total{job="shop", resource="product"}
        values: 0+0x4 1+0x40
      - series: tower_lock_release_failures_total{job="shop", resource="product"}
        values: 0+0x14 1+0x30
      - series: tower_lock_lost_leases_total{job="shop", resource="product"}
        values: 0+0x24 1+0x20
    alert_rule_test:
      - { alertname: LockHoldsTooLong, eval_time: 4m, exp_alerts: [] }
      - alertname: LockHoldsTooLong
        eval_time: 6m
        exp_alerts:
          - exp_labels: { job: shop, resource: product, severity: warning }
            exp_annotations: { summary: Holds of product are lasting longer than expected }
      - { alertname: LockHoldsTooLong, eval_time: 16m, exp_alerts: [] }

      - { alertname: LockReleasesFailing, eval_time: 6m, exp_alerts: [] }
      - alertname: LockReleasesFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: { job: shop, resource: product, severity: warning }
            exp_annotations:
              summary: Releases of product are failing, so keys may stay locked until their leases end
      - { alertname: LockReleasesFailing, eval_time: 26m, exp_alerts: [] }

      - { alertname: LockLeasesLost, eval_time: 16m, exp_alerts: [] }
      - alertname: LockLeasesLost
        eval_time: 26m
        exp_alerts:
          - exp_labels: { job: shop, resource: product, severity: critical }
            exp_annotations:
              summary: Locks on product were lost while held, so some outcomes are unknown
      - { alertname: LockLeasesLost, eval_time: 36m, exp_alerts: [] }
