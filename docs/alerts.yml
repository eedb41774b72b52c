# Prometheus alert rules for Callboard services. Each `job` is one service, and each `instance` one replica.
groups:
  - name: callboard
    rules:
      - alert: CallboardGone
        expr: max by (job) (last_over_time(callboard_live[1h])) unless max by (job) (callboard_live)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "No replica of {{ $labels.job }} has given metrics for five minutes"

      - alert: CallboardNotLive
        expr: callboard_live == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.subscription }} on {{ $labels.instance }} has lost too many threads; restart it"

      - alert: CallboardStalled
        expr: callboard_status{status="stalled"} == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.subscription }} on {{ $labels.instance }} handles nothing; `status` says why"

      - alert: CallboardPartitionsWithoutOwner
        expr: min by (job, subscription) (callboard_partitions_without_owner) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Partitions of {{ $labels.subscription }} have no owner, so their keys wait; `status` names them"

      - alert: CallboardDropping
        expr: sum by (job, subscription) (increase(callboard_settled_total{outcome="dropped"}[10m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "The Core mailbox of {{ $labels.subscription }} is full, and messages are lost"

      - alert: CallboardLettersNotStored
        expr: callboard_pending_letters > 0 and callboard_ready == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.subscription }} on {{ $labels.instance }} cannot store its dead letters"

      - alert: CallboardFallingBehind
        expr: max by (job, subscription) (callboard_falling_behind_per_second)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.subscription }} is falling behind; raise the limit that `status` names, or add replicas"

      - alert: CallboardDegraded
        expr: callboard_status{status="degraded"} == 1 unless ignoring (status) callboard_falling_behind_per_second
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.subscription }} on {{ $labels.instance }} is degraded; `status` says why"

      - alert: CallboardPaused
        expr: callboard_status{status="paused"} == 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.subscription }} on {{ $labels.instance }} has been paused for half an hour"

      - alert: CallboardDeadLetters
        expr: sum by (job, subscription, cause) (increase(callboard_dead_letters_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.subscription }} has new dead letters: {{ $labels.cause }}"

      - alert: CallboardTaskInTrouble
        expr: callboard_task_troubles > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The task {{ $labels.task }} on {{ $labels.instance }} is in trouble; `status` says why"
