# For `promtool test rules`. Each alert is seen both quiet and firing. Samples are a minute apart.
rule_files: [alerts.yaml]
tests:
  - name: A node of ours is down, and another job's is not our matter
    interval: 1m
    input_series:
      - series: 'up{job="pawlgate-enforcer", instance="e1"}'
        values: 0x20
      - series: 'up{job="pawlgate-enforcer", instance="e2"}'
        values: 1x20
      - series: 'up{job="other", instance="x"}'
        values: 0x20
    alert_rule_test:
      - {alertname: PawlgateNodeDown, eval_time: 4m}
      - alertname: PawlgateNodeDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: pawlgate-enforcer, instance: e1}
            exp_annotations:
              summary: e1 cannot be scraped
              runbook_url: docs/runbook.md#pawlgatenodedown

  - name: All control nodes go
    interval: 1m
    input_series:
      - series: 'pawlgate_control_quorum{job="pawlgate-control", instance="c1"}'
        values: 1x5 stale
    alert_rule_test:
      - {alertname: PawlgateNoControlNodes, eval_time: 7m}
      - alertname: PawlgateNoControlNodes
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No control node reports
              runbook_url: docs/runbook.md#pawlgatenocontrolnodes

  - name: All enforcers go
    interval: 1m
    input_series:
      - series: 'pawlgate_enforcer_ledger_up{job="pawlgate-enforcer", instance="e1"}'
        values: 1x5 stale
    alert_rule_test:
      - {alertname: PawlgateNoEnforcers, eval_time: 7m}
      - alertname: PawlgateNoEnforcers
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No enforcer reports
              runbook_url: docs/runbook.md#pawlgatenoenforcers

  - name: One node without a quorum is not yet the quorum's loss
    interval: 1m
    input_series:
      - series: 'pawlgate_control_quorum{job="pawlgate-control", instance="c1"}'
        values: 0x20
      - series: 'pawlgate_control_quorum{job="pawlgate-control", instance="c2"}'
        values: 1x9 0x10
    alert_rule_test:
      - {alertname: PawlgateNoQuorum, eval_time: 9m}
      - alertname: PawlgateNoQuorum
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, job: pawlgate-control}
            exp_annotations:
              summary: The control nodes have no quorum
              runbook_url: docs/runbook.md#pawlgatenoquorum

  - name: A node is cut off only while another has a quorum
    interval: 1m
    input_series:
      - series: 'pawlgate_control_quorum{job="pawlgate-control", instance="c1"}'
        values: 0x20
      - series: 'pawlgate_control_quorum{job="pawlgate-control", instance="c2"}'
        values: 0x9 1x10
    alert_rule_test:
      - {alertname: PawlgateControlNodeCutOff, eval_time: 9m}
      - alertname: PawlgateControlNodeCutOff
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: pawlgate-control, instance: c1}
            exp_annotations:
              summary: c1 is cut off from the quorum
              runbook_url: docs/runbook.md#pawlgatecontrolnodecutoff

  - name: An enforcer that moves is not cut off
    interval: 1m
    input_series:
      - series: 'pawlgate_enforcer_control_up{job="pawlgate-enforcer", instance="e1"}'
        values: 1 0 1 1 0x10
    alert_rule_test:
      - {alertname: PawlgateEnforcerCutOff, eval_time: 2m}
      - alertname: PawlgateEnforcerCutOff
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: pawlgate-enforcer, instance: e1}
            exp_annotations:
              summary: e1 has no control node, and will miss a halt
              runbook_url: docs/runbook.md#pawlgateenforcercutoff

  - name: Versions are compared within a policy
    interval: 1m
    input_series:
      - series: 'pawlgate_enforcer_policy_version{job="pawlgate-enforcer", instance="e1"}'
        values: 3x20
      - series: 'pawlgate_enforcer_policy_version{job="pawlgate-enforcer", instance="e2"}'
        values: 3x9 4x10
      - series: 'pawlgate_enforcer_policy_version{job="pawlgate-billing", instance="b1"}'
        values: 9x20
    alert_rule_test:
      - {alertname: PawlgatePolicyBehind, eval_time: 9m}
      - alertname: PawlgatePolicyBehind
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: pawlgate-enforcer, instance: e1}
            exp_annotations:
              summary: e1 is still on version 3 of its policy
              runbook_url: docs/runbook.md#pawlgatepolicybehind

  - name: Redis's outage is one alert
    interval: 1m
    input_series:
      - series: 'pawlgate_enforcer_ledger_up{job="pawlgate-enforcer", instance="e1"}'
        values: 1x4 0x10
      - series: 'pawlgate_enforcer_ledger_up{job="pawlgate-enforcer", instance="e2"}'
        values: 1x4 0x10
    alert_rule_test:
      - {alertname: PawlgateLedgerDown, eval_time: 5m}
      - alertname: PawlgateLedgerDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: pawlgate-enforcer}
            exp_annotations:
              summary: Redis does not answer 2 enforcer(s)
              runbook_url: docs/runbook.md#pawlgateledgerdown

  - name: A loss fires at once, and ends when it is acknowledged
    interval: 1m
    input_series:
      - series: 'pawlgate_enforcer_ledger_lost{job="pawlgate-enforcer", instance="e1"}'
        values: 0 1 1 0
      - series: 'pawlgate_enforcer_ledger_lost{job="pawlgate-enforcer", instance="e2"}'
        values: 0 0 1 0
    alert_rule_test:
      - {alertname: PawlgateLedgerLostWrites, eval_time: 3m}
      - alertname: PawlgateLedgerLostWrites
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, job: pawlgate-enforcer}
            exp_annotations:
              summary: Redis has lost writes, and calls that are not reads need approval
              runbook_url: docs/runbook.md#pawlgateledgerlostwrites

  - name: Postgres goes away
    interval: 1m
    input_series:
      - series: 'pawlgate_control_store_up{job="pawlgate-control", instance="c1"}'
        values: 1x4 0x5
    alert_rule_test:
      - {alertname: PawlgateStoreDown, eval_time: 4m}
      - alertname: PawlgateStoreDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: pawlgate-control, instance: c1}
            exp_annotations:
              summary: Postgres does not answer c1
              runbook_url: docs/runbook.md#pawlgatestoredown

  - name: A spool that only grows, beside a busy one and an idle one
    interval: 1m
    input_series:
      - series: 'pawlgate_control_spool_bytes{job="pawlgate-control", instance="c1"}'
        values: 0 500+100x15
      - series: 'pawlgate_control_spool_bytes{job="pawlgate-control", instance="c2"}'
        values: 900 400 700 900 400 700 900 400 700 900 400 700 900 400 700
      - series: 'pawlgate_control_spool_bytes{job="pawlgate-control", instance="c3"}'
        values: 0x15
    alert_rule_test:
      - {alertname: PawlgateRecordsNotStored, eval_time: 9m}
      - alertname: PawlgateRecordsNotStored
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning, job: pawlgate-control, instance: c1}
            exp_annotations:
              summary: Postgres takes no records from c1
              runbook_url: docs/runbook.md#pawlgaterecordsnotstored

  - name: Both spools of `run` make one alert
    interval: 1m
    input_series:
      - series: 'pawlgate_enforcer_spool_bytes{job="pawlgate", instance="r"}'
        values: 1000x4 536870912x5
      - series: 'pawlgate_control_spool_bytes{job="pawlgate", instance="r"}'
        values: 1000x4 1073741824x5
      - series: 'pawlgate_enforcer_spool_limit_bytes{job="pawlgate", instance="r"}'
        values: 1073741824x10
      - series: 'pawlgate_control_spool_limit_bytes{job="pawlgate", instance="r"}'
        values: 1073741824x10
    alert_rule_test:
      - {alertname: PawlgateSpoolFilling, eval_time: 4m}
      - alertname: PawlgateSpoolFilling
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: pawlgate, instance: r}
            exp_annotations:
              summary: 512MiB of records wait at r
              runbook_url: docs/runbook.md#pawlgatespoolfilling

  - name: A policy's own refusals are no outage
    interval: 1m
    input_series:
      - series: 'pawlgate_calls_total{job="pawlgate-enforcer", instance="e1", pawlgate_code="not_allowed"}'
        values: 0+90x30
      - series: 'pawlgate_calls_total{job="pawlgate-enforcer", instance="e1", pawlgate_code="unavailable"}'
        values: 0x9 10+10x20
    alert_rule_test:
      - {alertname: PawlgateCallsUnavailable, eval_time: 9m}
      - alertname: PawlgateCallsUnavailable
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, job: pawlgate-enforcer}
            exp_annotations:
              summary: 10% of calls are refused as unavailable
              runbook_url: docs/runbook.md#pawlgatecallsunavailable

  - name: A tool's own errors are not its upstream's
    interval: 1m
    input_series:
      - series: 'mcp_client_operation_duration_seconds_count{job="pawlgate-enforcer", instance="e1", gen_ai_tool_name="a"}'
        values: 0+30x20
      - series: 'mcp_client_operation_duration_seconds_count{job="pawlgate-enforcer", instance="e1", gen_ai_tool_name="a", error_type="upstream_failed"}'
        values: 0+10x20
      - series: 'mcp_client_operation_duration_seconds_count{job="pawlgate-enforcer", instance="e1", gen_ai_tool_name="b", error_type="tool_error"}'
        values: 0+10x20
    alert_rule_test:
      - {alertname: PawlgateUpstreamFailing, eval_time: 9m}
      - alertname: PawlgateUpstreamFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: pawlgate-enforcer, gen_ai_tool_name: a}
            exp_annotations:
              summary: 25% of calls to a fail
              runbook_url: docs/runbook.md#pawlgateupstreamfailing

  - name: A breaker counts once, though every node reports it
    interval: 1m
    input_series:
      - series: 'pawlgate_control_breakers_open{job="pawlgate-control", instance="c1"}'
        values: 0 1x10
      - series: 'pawlgate_control_breakers_open{job="pawlgate-control", instance="c2"}'
        values: 0 1x10
    alert_rule_test:
      - {alertname: PawlgateBreakerOpen, eval_time: 2m}
      - alertname: PawlgateBreakerOpen
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, job: pawlgate-control}
            exp_annotations:
              summary: 1 breaker(s) are not closed
              runbook_url: docs/runbook.md#pawlgatebreakeropen

  - name: A halt is left in force
    interval: 1m
    input_series:
      - series: 'pawlgate_control_halts{job="pawlgate-control", instance="c1"}'
        values: 1x70
    alert_rule_test:
      - {alertname: PawlgateHaltInForce, eval_time: 59m}
      - alertname: PawlgateHaltInForce
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: info, job: pawlgate-control}
            exp_annotations:
              summary: A halt has been in force for an hour
              runbook_url: docs/runbook.md#pawlgatehaltinforce

  - name: A few bad tokens, and then many
    interval: 1m
    input_series:
      - series: 'pawlgate_unauthenticated_total{job="pawlgate-enforcer", instance="e1", pawlgate_door="mcp"}'
        values: 0+5x15 200+120x20
    alert_rule_test:
      - {alertname: PawlgateManyUnauthenticated, eval_time: 15m}
      - alertname: PawlgateManyUnauthenticated
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: pawlgate-enforcer}
            exp_annotations:
              summary: Requests keep coming without a good token
              runbook_url: docs/runbook.md#pawlgatemanyunauthenticated
