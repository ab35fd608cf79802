# Prometheus rules. docs/runbook.md has an entry for each alert.
#
# Only the active relay reports the deployment's figures, so they move to another instance when the relays change
# places. `max without (instance, pod)` joins the pieces into one series.
groups:
  - name: turnpike
    rules:
      - alert: TurnpikeRelaysMissing
        expr: absent(turnpike_relay_active)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus reaches no relay.
          runbook: docs/runbook.md#turnpikerelaysmissing

      - alert: TurnpikeNotServing
        expr: max without (instance, pod) (turnpike_relay_serving) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No relay has its functions on the engine.
          runbook: docs/runbook.md#turnpikenotserving

      - alert: TurnpikeNoRelayReady
        expr: max without (instance, pod) (turnpike_relay_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No relay is ready, most likely for lack of Redis or NATS.
          runbook: docs/runbook.md#turnpikenorelayready

      - alert: TurnpikeNoStandby
        expr: sum without (instance, pod) (turnpike_relay_ready) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Only one relay is ready.
          runbook: docs/runbook.md#turnpikenostandby

      - alert: TurnpikeNoHandlers
        expr: max without (instance, pod) (turnpike_turns_queued > turnpike_turns_held and turnpike_slots == 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Pool {{ $labels.pool }} has queued turns, and no handler that takes any.
          runbook: docs/runbook.md#turnpikenohandlers

      - alert: TurnpikeQueueSlow
        expr: max without (instance, pod) (turnpike_queue_age_seconds > 300 unless turnpike_pool_paused == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The oldest queued turn in pool {{ $labels.pool }} is {{ $value | humanizeDuration }} old.
          runbook: docs/runbook.md#turnpikequeueslow

      - alert: TurnpikePoolLeftPaused
        expr: max without (instance, pod) (turnpike_turns_queued > 0 and turnpike_pool_paused == 1)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} is paused, with turns queued.
          runbook: docs/runbook.md#turnpikepoolleftpaused

      - alert: TurnpikeHandlersBroken
        expr: max without (instance, pod) (turnpike_handlers_broken) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} has handlers that can run no agent.
          runbook: docs/runbook.md#turnpikehandlersbroken

      - record: turnpike:leases_lost:total
        expr: max without (instance, pod) (turnpike_leases_lost_total)

      - alert: TurnpikeLeasesLost
        expr: increase(turnpike:leases_lost:total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A handler in pool {{ $labels.pool }} was lost during a {{ $labels.agent }} turn.
          runbook: docs/runbook.md#turnpikeleaseslost

      - record: turnpike:turns:total
        expr: max without (instance, pod) (turnpike_turns_total)

      - alert: TurnpikeTurnsFailing
        expr: |
          sum without (outcome) (increase(turnpike:turns:total{outcome!~"success|aborted"}[15m])) >= 3
            and
          sum without (outcome) (increase(turnpike:turns:total{outcome!~"success|aborted"}[15m]))
            > 0.2 * sum without (outcome) (increase(turnpike:turns:total[15m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over a fifth of the {{ $labels.agent }} turns in pool {{ $labels.pool }} fail.
          runbook: docs/runbook.md#turnpiketurnsfailing

      - alert: TurnpikeDeliveryLag
        expr: max without (instance, pod) (turnpike_delivery_lag_seconds) > 30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Events have waited {{ $value | humanizeDuration }} to reach the bus.
          runbook: docs/runbook.md#turnpikedeliverylag
