# For `promtool test rules`: each alert is silent at one time, and fires at a later one. A value lasts a minute.
rule_files: [../../../docs/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'callboard_live{job="shop", instance="a", subscription="billing"}', values: 1x5 stale }
    alert_rule_test:
      - { alertname: CallboardGone, eval_time: 10m }
      - alertname: CallboardGone
        eval_time: 12m
        exp_alerts:
          - exp_labels: { job: shop, severity: critical }
            exp_annotations: { summary: "No replica of shop has given metrics for five minutes" }
  - interval: 1m
    input_series:
      - { series: 'callboard_live{job="shop", instance="a", subscription="billing"}', values: 1x5 0x9 }
    alert_rule_test:
      - { alertname: CallboardNotLive, eval_time: 7m }
      - alertname: CallboardNotLive
        eval_time: 8m
        exp_alerts:
          - exp_labels: { job: shop, instance: a, subscription: billing, severity: critical }
            exp_annotations: { summary: "billing on a has lost too many threads; restart it" }
  - interval: 1m
    input_series:
      - { series: 'callboard_status{job="shop", instance="a", subscription="billing", status="stalled"}', values: 0 1 0x3 1x9 }
    alert_rule_test:
      - { alertname: CallboardStalled, eval_time: 2m }
      - alertname: CallboardStalled
        eval_time: 8m
        exp_alerts:
          - exp_labels: { job: shop, instance: a, subscription: billing, status: stalled, severity: critical }
            exp_annotations: { summary: "billing on a handles nothing; `status` says why" }
  - interval: 1m
    input_series:
      - { series: 'callboard_settled_total{job="shop", instance="a", subscription="billing", outcome="dropped"}', values: 7x5 8x9 }
      - { series: 'callboard_settled_total{job="shop", instance="a", subscription="billing", outcome="acked"}', values: 0+9x15 }
    alert_rule_test:
      - { alertname: CallboardDropping, eval_time: 5m }
      - alertname: CallboardDropping
        eval_time: 7m
        exp_alerts:
          - exp_labels: { job: shop, subscription: billing, severity: critical }
            exp_annotations: { summary: "The Core mailbox of billing is full, and messages are lost" }
  - interval: 1m
    input_series:
      - { series: 'callboard_pending_letters{job="shop", instance="a", subscription="billing"}', values: 2x30 }
      - { series: 'callboard_ready{job="shop", instance="a", subscription="billing"}', values: 1x10 0x19 }
    alert_rule_test:
      - { alertname: CallboardLettersNotStored, eval_time: 10m }
      - alertname: CallboardLettersNotStored
        eval_time: 17m
        exp_alerts:
          - exp_labels: { job: shop, instance: a, subscription: billing, severity: critical }
            exp_annotations: { summary: "billing on a cannot store its dead letters" }
  - interval: 1m
    input_series:
      - { series: 'callboard_falling_behind_per_second{job="shop", instance="a", subscription="billing"}', values: 0x20 }
    alert_rule_test:
      - { alertname: CallboardFallingBehind, eval_time: 9m }
      - alertname: CallboardFallingBehind
        eval_time: 10m
        exp_alerts:
          - exp_labels: { job: shop, subscription: billing, severity: warning }
            exp_annotations: { summary: "billing is falling behind; raise the limit that `status` names, or add replicas" }
  - interval: 1m
    input_series:
      - { series: 'callboard_status{job="shop", instance="a", subscription="billing", status="degraded"}', values: 1x40 }
      - { series: 'callboard_falling_behind_per_second{job="shop", instance="a", subscription="billing"}', values: 3x19 stale }
    alert_rule_test:
      - { alertname: CallboardDegraded, eval_time: 19m }
      - alertname: CallboardDegraded
        eval_time: 36m
        exp_alerts:
          - exp_labels: { job: shop, instance: a, subscription: billing, status: degraded, severity: warning }
            exp_annotations: { summary: "billing on a is degraded; `status` says why" }
  - interval: 1m
    input_series:
      - { series: 'callboard_status{job="shop", instance="a", subscription="billing", status="paused"}', values: 1x40 }
    alert_rule_test:
      - { alertname: CallboardPaused, eval_time: 29m }
      - alertname: CallboardPaused
        eval_time: 30m
        exp_alerts:
          - exp_labels: { job: shop, instance: a, subscription: billing, status: paused, severity: warning }
            exp_annotations: { summary: "billing on a has been paused for half an hour" }
  - interval: 1m
    input_series:
      - { series: 'callboard_dead_letters_total{job="shop", instance="a", subscription="billing", cause="rejected"}', values: 0x5 1x9 }
    alert_rule_test:
      - { alertname: CallboardDeadLetters, eval_time: 5m }
      - alertname: CallboardDeadLetters
        eval_time: 7m
        exp_alerts:
          - exp_labels: { job: shop, subscription: billing, cause: rejected, severity: warning }
            exp_annotations: { summary: "billing has new dead letters: rejected" }
  - interval: 1m
    input_series:
      - { series: 'callboard_task_troubles{job="shop", instance="a", task="postgres"}', values: 1x9 }
    alert_rule_test:
      - { alertname: CallboardTaskInTrouble, eval_time: 4m }
      - alertname: CallboardTaskInTrouble
        eval_time: 5m
        exp_alerts:
          - exp_labels: { job: shop, instance: a, task: postgres, severity: warning }
            exp_annotations: { summary: "The task postgres on a is in trouble; `status` says why" }
  - interval: 1m
    input_series:
      - { series: 'callboard_partitions_without_owner{job="shop", instance="a", subscription="book"}', values: 4x20 }
      - { series: 'callboard_partitions_without_owner{job="shop", instance="b", subscription="book"}', values: 0x9 2x10 }
    alert_rule_test:
      - { alertname: CallboardPartitionsWithoutOwner, eval_time: 11m }
      - alertname: CallboardPartitionsWithoutOwner
        eval_time: 13m
        exp_alerts:
          - exp_labels: { job: shop, subscription: book, severity: critical }
            exp_annotations: { summary: "Partitions of book have no owner, so their keys wait; `status` names them" }
