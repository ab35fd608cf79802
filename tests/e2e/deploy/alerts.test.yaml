# For `promtool test rules`. Each case lists all the alerts that fire at that time, so it also shows what stays quiet.
rule_files: [../../../infra/chart/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a healthy deployment whose relays change places
    interval: 1m
    input_series:
      - {series: 'turnpike_relay_active{pod="a"}', values: 1x9 0x20}
      - {series: 'turnpike_relay_active{pod="b"}', values: 0x9 1x20}
      - {series: 'turnpike_relay_serving{pod="a"}', values: 1x9 0x20}
      - {series: 'turnpike_relay_serving{pod="b"}', values: 0x10 1x19}
      - {series: 'turnpike_relay_ready{pod="a"}', values: 1x30}
      - {series: 'turnpike_relay_ready{pod="b"}', values: 1x30}
      - {series: 'turnpike_leases_lost_total{pod="a",pool="p",agent="claude"}', values: 7x9 stale}
      - {series: 'turnpike_leases_lost_total{pod="b",pool="p",agent="claude"}', values: _x10 7x20}
      - {series: 'turnpike_turns_total{pod="a",pool="p",agent="claude",outcome="success"}', values: 0+10x30}
      - {series: 'turnpike_turns_total{pod="a",pool="p",agent="claude",outcome="aborted"}', values: 0+10x30}
      - {series: 'turnpike_turns_total{pod="a",pool="p",agent="claude",outcome="error"}', values: 0+1x30}
      - {series: 'turnpike_turns_total{pod="a",pool="quiet",agent="claude",outcome="error"}', values: 1x4 2x25}
      - {series: 'turnpike_turns_queued{pod="b",pool="p"}', values: 0x30}
      - {series: 'turnpike_turns_held{pod="b",pool="p"}', values: 0x30}
      - {series: 'turnpike_slots{pod="b",pool="p"}', values: 0x30}
    promql_expr_test:
      - {expr: &firing 'count by (alertname, pool) (ALERTS{alertstate="firing"})', eval_time: 12m, exp_samples: []}
      - {expr: *firing, eval_time: 25m, exp_samples: []}

  - name: no relay is scraped
    promql_expr_test:
      - {expr: *firing, eval_time: 3m, exp_samples: [{labels: '{alertname="TurnpikeRelaysMissing"}', value: 1}]}

  - name: the engine goes, and then Redis
    interval: 1m
    input_series:
      - {series: 'turnpike_relay_active{pod="a"}', values: 1x30}
      - {series: 'turnpike_relay_serving{pod="a"}', values: 0x30}
      - {series: 'turnpike_relay_ready{pod="a"}', values: 0x30}
      - {series: 'turnpike_relay_ready{pod="b"}', values: 1x19 0x10}
      - {series: 'turnpike_delivery_lag_seconds{pod="a"}', values: 0+60x19 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 3m, exp_samples: [{labels: '{alertname="TurnpikeNotServing"}', value: 1}]}
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="TurnpikeNotServing"}', value: 1}
          - {labels: '{alertname="TurnpikeNoStandby"}', value: 1}
          - {labels: '{alertname="TurnpikeDeliveryLag"}', value: 1}
      - expr: *firing
        eval_time: 23m
        exp_samples:
          - {labels: '{alertname="TurnpikeNotServing"}', value: 1}
          - {labels: '{alertname="TurnpikeNoRelayReady"}', value: 1}

  - name: one pool has only a broken handler, and another is paused
    interval: 1m
    input_series:
      - {series: 'turnpike_relay_active{pod="a"}', values: 1x70}
      - {series: 'turnpike_turns_queued{pod="a",pool="broken"}', values: 3x19 0x50}
      - {series: 'turnpike_turns_held{pod="a",pool="broken"}', values: 0x70}
      - {series: 'turnpike_slots{pod="a",pool="broken"}', values: 0x70}
      - {series: 'turnpike_pool_paused{pod="a",pool="broken"}', values: 0x70}
      - {series: 'turnpike_handlers_broken{pod="a",pool="broken"}', values: 1x19 0x50}
      - {series: 'turnpike_queue_age_seconds{pod="a",pool="broken"}', values: 0+60x19 0x50}
      - {series: 'turnpike_turns_queued{pod="a",pool="paused"}', values: 3x70}
      - {series: 'turnpike_turns_held{pod="a",pool="paused"}', values: 3x70}
      - {series: 'turnpike_slots{pod="a",pool="paused"}', values: 0x70}
      - {series: 'turnpike_pool_paused{pod="a",pool="paused"}', values: 1x70}
      - {series: 'turnpike_queue_age_seconds{pod="a",pool="paused"}', values: 0+60x70}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="TurnpikeNoHandlers",pool="broken"}', value: 1}
          - {labels: '{alertname="TurnpikeHandlersBroken",pool="broken"}', value: 1}
          - {labels: '{alertname="TurnpikeQueueSlow",pool="broken"}', value: 1}
      - expr: *firing
        eval_time: 61m
        exp_samples: [{labels: '{alertname="TurnpikePoolLeftPaused",pool="paused"}', value: 1}]

  - name: a lease is lost just as the relays change places, and turns begin to fail
    interval: 1m
    input_series:
      - {series: 'turnpike_relay_active{pod="b"}', values: 1x40}
      - {series: 'turnpike_leases_lost_total{pod="a",pool="p",agent="claude"}', values: 0x4 stale}
      - {series: 'turnpike_leases_lost_total{pod="b",pool="p",agent="claude"}', values: _x5 1x35}
      - {series: 'turnpike_turns_total{pod="b",pool="p",agent="codex",outcome="success"}', values: 0+1x40}
      - {series: 'turnpike_turns_total{pod="b",pool="p",agent="codex",outcome="auth_failed"}', values: _x20 1+1x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="TurnpikeLeasesLost",pool="p"}', value: 1}]}
      - expr: *firing
        eval_time: 35m
        exp_samples: [{labels: '{alertname="TurnpikeTurnsFailing",pool="p"}', value: 1}]
